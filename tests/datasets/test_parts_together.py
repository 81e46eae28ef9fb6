"""Where the reading of DICOM, of labels and of earlier outputs meet."""

import shutil
from dataclasses import replace

import numpy as np
import pydicom

from fedpipeline.datasets.file_names import person_in
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.inference.stamps import Stamp, write_stamped
from fedpipeline.inference.value_names import write_value_names
from fedpipeline.io.dicom_seg import write_seg
from fedpipeline.io.label_tables import LabelTable
from fedpipeline.io.volume import digest_of_voxels, read_volume
from fedpipeline.tasks import SHIPPED_TASK, TISSUE
from tests.dicoms import save_series
from tests.phantoms import AFFINE, save

TINY = np.arange(1, 121).reshape(4, 5, 6)


def image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save(path, TINY.astype("u1"))
    return path


def taken(folder):
    [case] = find_scans([folder], TISSUE)
    return case.scans(TISSUE)[0]


def test_a_corrected_seg_comes_before_our_unedited_mask(tmp_path):
    save_series(tmp_path / "07/DICOM", TINY, AFFINE)
    scan, mask, seg = read_volume(taken(tmp_path)), (TINY % 4).astype("u1"), tmp_path / "07/corrected.dcm"
    stamp = str(Stamp("", "", voxels=digest_of_voxels(mask)))
    write_stamped(replace(scan, voxels=mask, path=tmp_path / "07/07_dseg.nii.gz", stamp=stamp))
    write_seg(scan, mask, TISSUE, seg)
    dataset = pydicom.dcmread(seg)
    dataset.Manufacturer = "OHIF"
    dataset.save_as(seg)
    assert [case.label(TISSUE) for case in find_cases(tmp_path, TISSUE)] == [seg]


def test_patients_with_the_same_identifiers_are_cases_by_their_folders(tmp_path):
    moved = AFFINE.copy()
    moved[:3, 3] += 3.3
    save_series(tmp_path / "p1", TINY, AFFINE, ImageType=["ORIGINAL", "PRIMARY", "M", "NORM"])
    save_series(tmp_path / "p2", TINY + 1, moved, SeriesInstanceUID="1.9")
    assert [case.name for case in find_scans([tmp_path], TISSUE)] == ["p1", "p2"]


def test_a_patient_who_is_not_read_in_a_zip_fails(tmp_path):
    save_series(tmp_path / "all/p1", TINY, AFFINE)
    image(tmp_path / "all/p1/t1.nii.gz")
    image(tmp_path / "all/p2/t1.nii.gz")
    (tmp_path / "all/p3.zip").write_bytes(b"PK")
    shutil.make_archive(str(tmp_path / "batch"), "zip", tmp_path / "all")
    assert [case.name for case in find_scans([tmp_path / "batch.zip"], TISSUE) if case.problem] == ["p2", "p3"]


def test_our_tables_do_not_describe_a_users_labels(tmp_path):
    ours, theirs = image(tmp_path / "07_dseg.nii.gz"), image(tmp_path / "07_desc-manual_dseg.nii.gz")
    write_value_names(tmp_path / "dseg.tsv", ours, SHIPPED_TASK.tissues)
    assert LabelTable.of(image(tmp_path / "07_seg.nii.gz")) is None
    (tmp_path / "dseg.tsv").write_text("index\tname\n1\tGM\n2\tWM\n3\tCSF\n")
    write_value_names(tmp_path / "dseg.tsv", ours, SHIPPED_TASK.tissues)
    assert [LabelTable.of(each).path.name for each in (ours, theirs)] == ["07_dseg.tsv", "dseg.tsv"]


def test_a_spoiled_gradient_echo_and_a_slow_mprage_are_t1s(tmp_path):
    spoiled = {"SequenceVariant": "SP", "RepetitionTime": 9.6, "FlipAngle": 30, "SeriesDescription": "T1W_3D_FFE"}
    for number, tags in enumerate([spoiled, {"RepetitionTime": 4300, "InversionTime": 1370}]):
        save_series(tmp_path / str(number), TINY, AFFINE, ScanningSequence="GR", EchoTime=4, **tags)
        assert taken(tmp_path / str(number))


def test_an_entity_that_reads_as_a_t1_does_not_make_another_person(tmp_path):
    for name in ("mprage", "spgr"):
        image(tmp_path / f"sub-02/anat/sub-02_acq-{name}_T1w.nii.gz")
    assert {person_in(case.name) for case in find_cases(tmp_path, TISSUE)} == {"sub-02"}


def test_shorthand_for_with_contrast(tmp_path):
    for number, (before, after) in enumerate([("T1 w/o", "T1 w/"), ("T1 s/c", "T1 c/c")]):
        save_series(tmp_path / str(number), TINY, AFFINE, 2, SeriesDescription=before)
        save_series(tmp_path / str(number), np.tile(TINY, 4), AFFINE, 3, SeriesDescription=after)
        assert taken(tmp_path / str(number)).number == "2"


def test_corrected_b_values_make_a_case_due_again(tmp_path):
    dwi, stamps = image(tmp_path / "dwi.nii.gz"), set()
    for text in ("1000 0", "0 1000"):
        (tmp_path / "dwi.bval").write_text(text)
        stamps.add(Stamp.of([dwi]).content)
    assert len(stamps) == 2
