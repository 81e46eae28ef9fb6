import shutil
from copy import deepcopy
from functools import partial

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid
from scipy.spatial.transform import Rotation

import fedpipeline
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.errors import InputError
from fedpipeline.inference.stamps import Stamp
from fedpipeline.io.volume import read_volume
from fedpipeline.tasks import TISSUE, task_named
from tests.dicoms import item, save_enhanced, save_series
from tests.phantoms import AFFINE, phantom, save, voxels_of

IMAGE, LABEL = phantom()
OBLIQUE = nib.affines.from_matvec(Rotation.from_euler("xz", [12, 100], degrees=True).as_matrix()) @ AFFINE
DIFFUSION = task_named("stroke", classes=["lesion"], channels={"dwi": None, "adc": None})
FORMS = {
    "shuffled names": save_series,
    "no suffix, in subfolders": partial(save_series, name="part{1}/IM{0}"),
    "run-length": partial(save_series, syntax=uid.RLELossless),
    "JPEG-LS": partial(save_series, syntax=uid.JPEGLSLossless),
    "enhanced multi-frame": save_enhanced,
    "enhanced, with each frame's own geometry": partial(save_enhanced, per_frame=True),
    "enhanced, in two files": partial(save_enhanced, files=2),
    "enhanced, in forty files": partial(save_enhanced, files=40),
    "a wrong spacing between slices": partial(save_series, SpacingBetweenSlices=-0.5),
    "a spacing of zero": partial(save_series, SpacingBetweenSlices=0),
    "anonymised": partial(save_series, PatientSex="U", PatientBirthDate="00000000", StudyTime="10:11:12"),
}


def scans(*paths, task=TISSUE, **options):
    [case] = find_scans(paths, task, **options)
    return case.scans(task)


@pytest.mark.parametrize("form", FORMS)
def test_a_series_gives_the_mask_of_its_nifti_and_a_seg_that_holds_it(tmp_path, form):
    files = FORMS[form](tmp_path / "01", IMAGE, OBLIQUE)
    (tmp_path / "01/notes.txt").write_text("not an image")
    volume = read_volume(*scans(tmp_path / "01"))
    np.testing.assert_array_equal(volume.voxels, IMAGE)
    np.testing.assert_allclose(volume.affine, OBLIQUE, atol=1e-3)

    inputs = [tmp_path / "01", save(tmp_path / "02.nii", IMAGE, OBLIQUE)]
    dicom, nifti = fedpipeline.segment(inputs, tmp_path / "out")
    mask = voxels_of(dicom.mask)
    assert (mask != voxels_of(nifti.mask)).sum() < 5 < (mask == 3).sum()
    assert b"Zyzzyva" not in nib.load(dicom.mask).to_bytes()

    # Read back with pydicom alone, by each frame's place and the slice that it refers to.
    seg, found = pydicom.dcmread(tmp_path / "out/01_dseg.dcm"), np.zeros_like(mask)
    sources = {pydicom.dcmread(file).SOPInstanceUID for file in files}
    for frame, group in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        ras = np.multiply(group.PlanePositionSequence[0].ImagePositionPatient, [-1, -1, 1])
        column, row, index = nib.affines.apply_affine(np.linalg.inv(OBLIQUE), ras).round().astype(int)
        found[:, :, index] += frame.T * np.uint8(group.SegmentIdentificationSequence[0].ReferencedSegmentNumber)
        assert (column, row) == (0, 0)
        if not form.endswith("files"):
            assert group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID in sources
    assert {
        each.ReferencedSOPInstanceUID for each in seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    } == sources
    spacing = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices
    assert spacing == pytest.approx(1, abs=1e-3)
    np.testing.assert_array_equal(found, mask)
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.3.1"
    assert [(s.SegmentLabel, s.SegmentedPropertyTypeCodeSequence[0].CodeValue) for s in seg.SegmentSequence] == [
        ("CSF", "65216001"),
        ("grey matter", "389081007"),
        ("white matter", "389080008"),
    ]


def test_itks_own_series_reader_agrees_on_where_a_series_lies(tmp_path):
    save_series(tmp_path / "01", IMAGE, OBLIQUE)
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "01"))
    SimpleITK.WriteImage(SimpleITK.ReadImage(files), tmp_path / "01.nii")
    np.testing.assert_allclose(
        read_volume(*scans(tmp_path / "01")).affine, nib.load(tmp_path / "01.nii").affine, atol=1e-3
    )


def test_the_one_fitting_series_is_taken_and_several_are_listed(tmp_path):
    save_series(tmp_path, IMAGE[..., :9], AFFINE, 1, SeriesDescription="AAHead_Scout t1")
    save_series(tmp_path, IMAGE, AFFINE, 2, SeriesDescription="t2_tse")
    with pytest.raises(InputError, match=r"no MR series that fits.*series 2 't2_tse'"):
        scans(tmp_path)
    save_series(tmp_path / "a", IMAGE, AFFINE, 3)
    save_series(tmp_path, IMAGE, AFFINE, 4, SeriesDescription="t1 MPR", ImageType=["DERIVED", "SECONDARY"])
    assert scans(tmp_path)[0].number == "3"
    save_series(tmp_path, IMAGE, AFFINE, 6, SeriesDescription="Ax T1 SE +C")
    assert scans(tmp_path)[0].number == "3"
    files = save_series(tmp_path, IMAGE, AFFINE, 5, SeriesDescription="SPGR FA 12 headcoil")
    with pytest.raises(InputError, match=r"several series.*series 5 'SPGR.*series 3.*--series"):
        scans(tmp_path)
    by_pattern = task_named("tissue", classes=TISSUE.classes, channels={"t1": "*coil"})
    chosen = scans(tmp_path, series="5"), scans(tmp_path, series="spgr"), scans(files[7]), scans(*files)
    assert {(series.number, len(series.frames)) for [series] in (*chosen, scans(tmp_path, task=by_pattern))} == {
        ("5", 40)
    }


def test_stroke_takes_each_sequence_and_the_weighted_half_of_a_dwi(tmp_path):
    for b_value in (0, 1000):
        options = {"SeriesDescription": "ep2d_diff_TRACEW", "SequenceName": f"*ep_b{b_value}t"}
        save_series(tmp_path, IMAGE, AFFINE, 1, name=f"{b_value}-{{}}", **options)
    save_series(tmp_path, IMAGE, AFFINE, 2, SeriesDescription="ep2d_diff_ADC")
    save_series(tmp_path, IMAGE, AFFINE, 3, SeriesDescription="ADC again")
    dwi, adc = scans(tmp_path, task=DIFFUSION, series="2")
    assert (dwi.b_value, len(dwi.frames), adc.number) == (1000, 40, "2")


@pytest.mark.parametrize(("kept", "cause"), [(None, "has a gap: 2.00 mm"), (200, "has a gap"), (-500, "cut off")])
def test_a_missing_or_cut_off_slice_is_refused(tmp_path, kept, cause):
    file = save_series(tmp_path, IMAGE, AFFINE)[20]
    file.write_bytes(file.read_bytes()[:kept]) if kept else file.unlink()
    with pytest.raises(InputError, match=cause):
        read_volume(*scans(tmp_path))


def test_a_ct_and_a_time_series_are_refused(tmp_path):
    save_series(tmp_path / "ct", IMAGE, AFFINE, Modality="CT")
    for time in (1, 2):
        save_series(tmp_path / "twice", IMAGE * time, AFFINE, name=f"{time}-{{}}")
    ct, twice = fedpipeline.segment([tmp_path / "ct", tmp_path / "twice"], tmp_path / "out")
    assert "no MR series" in ct.problem
    assert "--series" not in ct.problem
    assert "several images at one place" in twice.problem


def test_cases_are_named_after_folders_and_find_their_labels(tmp_path):
    save_series(tmp_path / "a/DICOM/401", IMAGE, AFFINE, StudyInstanceUID="1.1")
    save(tmp_path / "a/seg.nii", LABEL)
    save_series(tmp_path / "images/b", phantom(1)[0], AFFINE, StudyInstanceUID="1.2")
    save(tmp_path / "labels/b.nii", phantom(1)[1])
    shutil.copytree(tmp_path / "a/DICOM", tmp_path / "c")
    result = fedpipeline.check(tmp_path)
    assert sorted((case.name, bool(case.volumes_ml)) for case in result.cases) == [
        ("a", True),
        ("b", True),
        ("c", False),
    ]


def test_patients_are_never_mixed_lost_or_split_between_visits(tmp_path):
    for number, sequence in enumerate(["dwi", "adc"], 1):
        save_series(tmp_path / "flat", IMAGE, AFFINE, number, SeriesDescription=sequence, PatientID=f"P{number}")
    assert [len(case.files.keys() & DIFFUSION.channels) for case in find_scans([tmp_path / "flat"], DIFFUSION)] == [
        1,
        1,
    ]
    for number, place in enumerate(["a/2020", "a/2021", "b/2020"]):
        files = save_series(
            tmp_path / "site" / place, IMAGE, AFFINE, number, PatientID=place[0], StudyInstanceUID=f"1.{number}"
        )
    for file in files:
        del (dataset := pydicom.dcmread(file)).ImagePositionPatient
        dataset.save_as(file)
    results = fedpipeline.segment(tmp_path / "site")
    assert [result.case for result in results] == ["a_ses-2020", "a_ses-2021", "b"]
    assert "without the slices' positions" in results[2].problem


def test_the_next_patient_in_one_folder_keeps_the_last_ones_mask(tmp_path):
    for seed in (1, 2):
        file = save_series(tmp_path / "disc", phantom(seed)[0], AFFINE, PatientID=f"P{seed}")[3]
        (dataset := pydicom.dcmread(file)).ImageOrientationPatient[1] = 1e-6  # as scanners round it
        dataset.save_as(file)
        fedpipeline.segment(tmp_path / "disc", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.glob("out/*.dcm")) == ["disc-2_dseg.dcm", "disc_dseg.dcm"]


def test_a_converted_file_is_read_instead_of_its_series(tmp_path):
    save_series(tmp_path / "01/DICOM", IMAGE, AFFINE)
    file = save(tmp_path / "01/01_T1w.nii.gz", IMAGE)
    assert scans(tmp_path) == scans(tmp_path / "01") == [file]
    assert scans(tmp_path, series="1")[0].number == "1"


@pytest.mark.parametrize("component", ["PHASE", "REAL"])
def test_the_magnitude_frames_of_a_file_are_taken_and_get_a_seg(tmp_path, component):
    dataset = pydicom.dcmread(file := save_enhanced(tmp_path / "01", IMAGE, OBLIQUE)[0])
    phases = deepcopy(dataset.PerFrameFunctionalGroupsSequence)
    for group in phases:
        group.MRImageFrameTypeSequence = [
            item(FrameType=["ORIGINAL", "PRIMARY", "T1", "NONE"], ComplexImageComponent=component)
        ]
    dataset.PerFrameFunctionalGroupsSequence.extend(phases)
    dataset.NumberOfFrames, dataset.PixelData = 2 * len(phases), dataset.PixelData + bytes(len(dataset.PixelData))
    dataset.save_as(file)
    [result] = fedpipeline.segment(tmp_path / "01", tmp_path / "out")
    assert pydicom.dcmread(result.others[0]).pixel_array.sum() == np.count_nonzero(voxels_of(result.mask)) > 0


def test_a_seg_never_replaces_a_slice(tmp_path):
    file = save_series(tmp_path, IMAGE, AFFINE)[0]
    before = file.read_bytes()
    assert "would be lost" in fedpipeline.segment(tmp_path, file)[0].problem
    assert file.read_bytes() == before


def test_a_task_with_both_takes_the_t1_before_and_the_one_after_contrast(tmp_path):
    for number, description in enumerate(("t1_mprage post", "T2 TSE", "t1_mprage"), 1):
        save_series(tmp_path / str(number), IMAGE, OBLIQUE, number=number, SeriesDescription=description)
    task = task_named("custom", channels=dict.fromkeys(["T1w", "t1ce", "T2w"]))
    assert [each.number for each in scans(tmp_path, task=task)] == ["3", "1", "2"]


def test_another_echo_of_one_enhanced_file_is_not_skipped_as_done(tmp_path):
    dataset = pydicom.dcmread(file := save_enhanced(tmp_path, IMAGE[:4, :5, :6], AFFINE)[0])
    dataset.PerFrameFunctionalGroupsSequence.extend(deepcopy(dataset.PerFrameFunctionalGroupsSequence))
    for index, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        group.MREchoSequence = [item(EffectiveEchoTime=2.0 + index // 6)]
    dataset.save_as(file)
    assert Stamp.of(scans(tmp_path, series="1.1")).content != Stamp.of(scans(tmp_path, series="1.2")).content
