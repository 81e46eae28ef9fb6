"""Discs, zips and odd files in a batch: each patient gets a mask or a failure, and all else is listed."""

import shutil
import zipfile

import numpy as np
import pydicom
import pytest

import fedpipeline
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.errors import UsageError
from fedpipeline.io import archives
from fedpipeline.io.dicom_seg import write_seg
from fedpipeline.io.volume import read_volume
from fedpipeline.tasks import SHIPPED_TASK, TISSUE
from tests.dicoms import item, save_mosaic, save_series
from tests.phantoms import AFFINE, make_site, phantom, save

TINY = np.arange(1, 91).reshape(3, 5, 6)  # its frames do not fill whole bytes


def zipped(folder, archive, inside="Zyzzyva/"):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for path in sorted(folder.iterdir()):
            file.writestr(inside + path.name, path.read_bytes())
    shutil.rmtree(folder)
    return archive


def write_dicomdir(folder, *patients):
    records = []
    for names in patients:
        records.append(item(DirectoryRecordType="PATIENT"))
        records += [item(DirectoryRecordType="IMAGE", ReferencedFileID=name.upper()) for name in names]
    item(DirectoryRecordSequence=records).save_as(folder / "DICOMDIR", implicit_vr=True)


def one_scan(path):
    [case] = find_scans([path], TISSUE)
    return case.name, read_volume(*case.scans(TISSUE))


@pytest.mark.parametrize("inside", ["", "Zyzzyva/a/", "../../", "/root/", "C:\\scans\\"])
def test_a_zip_is_read_in_place_and_named_after_itself(tmp_path, inside):
    save_series(tmp_path / "files", TINY, AFFINE, name="IM{}", syntax=pydicom.uid.RLELossless)
    archive = zipped(tmp_path / "files", tmp_path / "a/b/07.zip", inside)
    for given in (archive, archive.parent):
        name, scan = one_scan(given)
        assert (name, scan.voxels.tolist()) == ("07", TINY.tolist())
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [archive]


def test_a_zip_past_a_limit_is_refused_and_one_that_was_unpacked_is_read_once(tmp_path, monkeypatch):
    save_series(tmp_path / "files", TINY, AFFINE)
    archive = zipped(tmp_path / "files", tmp_path / "07.zip")
    with monkeypatch.context() as patch:
        patch.setattr(archives, "MOST_MEMBERS", 5)
        with pytest.raises(UsageError, match=r"07.zip is not used: it claims 6 files.*limits"):
            one_scan(archive)
    shutil.unpack_archive(archive, tmp_path / "07")
    assert one_scan(tmp_path)[1].path.parent == tmp_path / "07/Zyzzyva"


@pytest.mark.parametrize(("implicit", "little_endian"), [(True, True), (False, True), (False, False)])
def test_files_without_a_preamble_are_found(tmp_path, implicit, little_endian):
    for path in save_series(tmp_path, TINY, AFFINE, name="IM{}"):
        dataset = pydicom.dcmread(path)
        dataset.PixelData = dataset.pixel_array.astype("<u2" if little_endian else ">u2").tobytes()
        item(**{each.keyword: each.value for each in dataset}).save_as(
            path, implicit_vr=implicit, little_endian=little_endian
        )
    np.testing.assert_array_equal(one_scan(tmp_path)[1].voxels, TINY)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞"),
        ("GB18030", "王^小东"),
        ("ISO_IR 144", "Иванов^Иван"),
        ("ISO_IR 100", "Müller^Jörg"),
        ("no such set", "Doe^Jane"),
    ],
)
def test_any_character_set_gets_its_seg(tmp_path, character_set, name):
    tags = {"SpecificCharacterSet": character_set, "PatientName": name, "StudyDescription": name}
    save_series(tmp_path / "01", TINY, AFFINE, **tags)
    write_seg(one_scan(tmp_path / "01")[1], (TINY % 7 % 4).astype(np.uint8), TISSUE, tmp_path / "seg.dcm")
    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    assert (seg.PatientName, seg.StudyDescription) == (name, name)
    np.testing.assert_array_equal(seg.pixel_array.reshape(3, 6, 5, 3), [(k == TINY % 7 % 4).T for k in (1, 2, 3)])


@pytest.mark.parametrize("value", [0, 2])
def test_highdicom_reads_the_seg_of_a_mosaic_even_if_it_is_empty(tmp_path, value):
    import highdicom

    save_mosaic(tmp_path / "01/1.IMA", TINY, AFFINE, 1000)
    mask = np.full(TINY.shape, value, np.uint8)
    write_seg(read_volume(*find_scans([tmp_path], TISSUE, series="1")[0].scans(TISSUE)), mask, TISSUE, tmp_path / "seg")
    volume = highdicom.seg.segread(tmp_path / "seg").get_volume(combine_segments=True)
    assert (volume.array.sum(), volume.spacing) == (mask.sum(), pytest.approx([1, 1.5, 1]))


@pytest.mark.parametrize(
    ("names", "failed", "listed"),
    [
        ("sub01_T1w.nii sub01_PD.nii sub02_PD.nii sub01_seg.nii notes.txt", ["sub02"], ["notes.txt", "sub01_PD.nii"]),
        ("alice.nii alice_pd.nii bob_PD.nii", ["bob"], ["alice_pd.nii"]),
        ("t1.nii sub02_PD.nii", ["sub02"], []),
        ("site/alice_T1w.nii site/bob_PD.nii", ["bob"], []),
        (
            "p1/t1.nii p1/t2.nii p1/ax_dwi.nii p2/pd.nii p3/scan.jpg docs/a.pdf",
            ["p2", "p3"],
            ["a.pdf", "ax_dwi.nii", "t2.nii"],
        ),
        ("p1/t1.nii p1/old.tar.gz other/export.rar p9.zip", ["other", "p9"], ["old.tar.gz"]),
        ("mprage_sag.nii resting_bold.nii", [], ["resting_bold.nii"]),
        ("t1.nii pd.nii t1.json", [], ["pd.nii"]),
        (
            "sub-1/anat/sub-1_T1w.nii sub-1/func/sub-1_task-a_bold.nii sub-2/dwi/sub-2_dwi.nii",
            ["sub-2"],
            ["sub-1_task-a_bold.nii"],
        ),
        ("t1/01.nii pd/01_pd.nii pd/02_pd.nii", ["02"], ["01_pd.nii"]),
        ("p1/t1.nii p2/DICOM/1.dcm p2/DICOM/2.dcm anna/scan.mnc", ["anna", "p2"], []),
    ],
)
def test_a_patient_without_a_scan_fails_and_all_else_is_listed(tmp_path, names, failed, listed):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("cut off")
    unused = []
    cases = find_scans([tmp_path], SHIPPED_TASK, on_unused=unused.append)
    assert sorted(case.name for case in cases if case.problem) == failed
    assert sorted(each.path.name for each in unused) == listed


def test_a_scanners_raw_data_is_listed_but_not_as_damaged(tmp_path):
    save_series(tmp_path, TINY, AFFINE)
    raw = item(SOPClassUID=pydicom.uid.RawDataStorage, SOPInstanceUID="1.2", Modality="MR")
    raw.save_as(tmp_path / "XX_0001", implicit_vr=True)
    unused = []
    assert len(find_scans([tmp_path], TISSUE, on_unused=unused.append)) == 1
    assert "XX_0001 is not used: it is DICOM without grey-scale slices" in str(*unused)


def test_a_mixed_batch_loses_nobody(tmp_path, cli):
    batch, image = tmp_path / "batch", phantom()[0]
    files = save_series(batch / "p1", image, AFFINE, name="im{}")
    write_dicomdir(batch / "p1", [path.name for path in files], ["ELSEWHERE"])
    save_series(tmp_path / "files", image, AFFINE, StudyInstanceUID="1.2", PatientID="2")
    zipped(tmp_path / "files", batch / "p2/export.zip")
    save(batch / "p3.nii", image).rename(batch / "p3.Nii")
    save(batch / "p4_PD.nii.gz", image)
    (batch / "p5").mkdir()
    done = cli("segment", batch, "--out", batch / "masks")
    assert sorted(path.name for path in batch.glob("masks/p?_dseg.*")) == [
        *(f"p{number}_dseg{suffix}" for number in (1, 2) for suffix in (".dcm", ".nii.gz")),
        "p3_dseg.nii.gz",
    ]
    assert done.returncode == 1
    assert "p4 failed: " in done.stderr
    assert "p5 is not used: it is empty" in done.stderr
    assert "all of 1 of its 2 patients" in done.stderr
    assert "stroke" not in done.stderr
    unused = []
    assert [case.name for case in find_scans([batch], TISSUE, on_unused=unused.append) if not case.problem] == [
        "p1",
        "p2",
        "p3",
    ]
    assert unused == []


def test_check_reads_a_zip_beside_its_label_and_lists_what_is_not_used(tmp_path):
    site, (image, label) = make_site(tmp_path / "site", [1]), phantom(2)
    save_series(tmp_path / "files", image, AFFINE)
    zipped(tmp_path / "files", site / "02/DICOM.zip")
    save(site / "02/seg.nii", label)
    save(site / "03_PD.nii", image)
    result = fedpipeline.check(site)
    assert (sorted(case.name for case in result.cases if case.volumes_ml), result.problems) == (["01", "02"], [])
    assert any("03_PD.nii is not used" in note for note in result.notes)
