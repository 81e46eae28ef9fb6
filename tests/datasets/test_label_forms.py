"""One label, in each form that tools save it in, reads the same in `check` and in `evaluate`."""

import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest

import fedpipeline
from fedpipeline.datasets.cohort import find_cohort, load_record
from fedpipeline.datasets.listing import Listing
from fedpipeline.io.dicom_seg import write_seg
from fedpipeline.io.volume import read_volume
from fedpipeline.tasks import CUSTOM, SHIPPED_TASK, TISSUE
from tests.dicoms import save_series
from tests.label_files import save_dicom_seg, save_slicers
from tests.phantoms import AFFINE, phantom, save

IMAGE, LABEL = phantom(shape=(43, 23, 40))  # a frame's bits fill no whole number of bytes
CSF, GM, WM = (value == LABEL for value in (1, 2, 3))
ML = {"csf": CSF.sum() * 0.0015, "gm": GM.sum() * 0.0015, "wm": WM.sum() * 0.0015}
IN_BIDS_ORDER = np.uint8([0, 3, 1, 2])[LABEL]
NAMED = [("Gray matter", 0, 1), ("White Matter (WM)", 0, 2), ("CSF", 0, 3)]


def a_file_each(*names):
    return lambda folder: [save(folder / n, 255 * np.uint8(m)) for n, m in zip(names, (CSF, GM, WM), strict=True)]


def slicers(layers, segments, **options):
    return lambda folder: save_slicers(folder / "Segmentation.seg.nrrd", layers, segments, **options)


FORMS = {
    "quantised": lambda folder: save(folder / "seg.nii", np.float32(np.round(LABEL / 0.07) * 0.07)),
    "BIDS masks": a_file_each("label-CSF_mask.nii", "label-GM_mask.nii", "label-WM_mask.nii"),
    "bare names": a_file_each("csf.nii", "Grey matter.nii", "white_matter.nii"),
    "masks in a folder": a_file_each("masks/01_csf_seg.nii", "masks/01_gm_seg.nii", "masks/01_wm_seg.nii"),
    "a folder for each class": a_file_each("../labels/CSF/01.nii", "../labels/GM/01.nii", "../labels/WM/01.nii"),
    "cropped": slicers([IN_BIDS_ORDER], NAMED, cropped=True),
    "layers": slicers([WM, CSF, GM], [("WM", 0, 1), ("CSF", 1, 1), ("GM", 2, 1)], cropped=True),
    "overlapping": slicers([CSF, LABEL > 0, WM | CSF], [("CSF", 0, 1), ("GM", 1, 1), ("WM", 2, 1)]),
    "unnamed layers": slicers([CSF + 2 * GM, WM], [("Segment_1", 0, 1), ("Segment_2", 0, 2), ("Segment_3", 1, 1)]),
    "Slicer 4.10": slicers([GM, WM, CSF], [("GM",), ("WM",), ("CSF",)], cropped=True),
}


def dices(masks, truth, **options):
    result = fedpipeline.evaluate(masks, truth, **options)
    assert result.failed == {}
    return [scores["dice"] for case in result.cases.values() for scores in case.values()]


def assert_reads_as_the_label(site, mask):
    [case] = (result := fedpipeline.check(site)).cases
    assert (result.problems, case.name, case.volumes_ml) == ([], "01", pytest.approx(ML))
    assert dices(save(mask, LABEL).parent, site) == [1, 1, 1]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_same_label(tmp_path, form):
    save(tmp_path / "site/01/t1.nii", IMAGE)
    FORMS[form](tmp_path / "site/01")
    assert_reads_as_the_label(tmp_path / "site", tmp_path / "masks/01_dseg.nii.gz")
    # Labels of tissues also fine-tune the structures.
    subject = load_record(find_cohort(tmp_path / "site", SHIPPED_TASK).train[0], SHIPPED_TASK)
    assert subject.volumes_ml == pytest.approx(ML)


@pytest.mark.parametrize(
    ("kind", "name"), [("BINARY", "01/seg.dcm"), ("FRACTIONAL", "01/DICOM/IM999"), ("LABELMAP", "exports/1.2.3.dcm")]
)
def test_a_dicom_seg_finds_its_series(tmp_path, kind, name):
    slices = save_series(tmp_path / "site/01/DICOM", IMAGE.clip(0), AFFINE)
    save_dicom_seg(tmp_path / "site" / name, slices, {"White matter": WM, "CSF": CSF, "Gray matter": GM}, kind)
    assert_reads_as_the_label(tmp_path / "site", tmp_path / "masks/01_dseg.nii.gz")


def test_a_zip_may_hold_a_dicom_seg_for_each_class(tmp_path):
    slices = save_series(tmp_path / "export/DICOM", IMAGE.clip(0), AFFINE)
    for number, (name, mask) in enumerate({"White matter": WM, "Cerebrospinal fluid": CSF, "Gray matter": GM}.items()):
        save_dicom_seg(tmp_path / f"export/SEG/{number}", slices, {name: mask}, coded=True)
    shutil.make_archive(tmp_path / "site/01", "zip", tmp_path / "export")
    assert_reads_as_the_label(tmp_path / "site", tmp_path / "masks/01_dseg.nii.gz")


def test_a_dicom_seg_labels_the_converted_scan_beside_it(tmp_path):
    slices = save_series(tmp_path / "archive", IMAGE.clip(0), AFFINE)
    save(tmp_path / "site/01/t1.nii", IMAGE)
    save_dicom_seg(tmp_path / "site/01/drawn.dcm", slices, {"GM": GM, "WM": WM, "CSF": CSF}, coded=True)
    assert_reads_as_the_label(tmp_path / "site", tmp_path / "masks/01_dseg.nii.gz")


@pytest.mark.parametrize("marked", [[7], [3, 5, 9], [3, 5, 8]])
def test_a_dicom_seg_of_a_few_slices_needs_no_stated_spacing(tmp_path, marked):
    lesion = np.zeros_like(LABEL)
    lesion[10:15, 8:11, marked] = 1
    path = save_dicom_seg(tmp_path / "a.dcm", save_series(tmp_path / "a", IMAGE.clip(0), AFFINE), {"lesion": lesion})
    seg = pydicom.dcmread(path)
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.pop("SpacingBetweenSlices", None)
    measures.SliceThickness = 0.7
    seg.save_as(path)
    assert dices(save(tmp_path / "mask.nii", lesion), path, classes=["lesion"]) == [1]


@pytest.mark.parametrize("task", [TISSUE, SHIPPED_TASK.tissues, replace(CUSTOM, classes=["left_x", "lesion", "pons"])])
def test_our_own_dicom_seg_is_scored_like_its_mask(tmp_path, task):
    save_series(tmp_path / "site/01", IMAGE.clip(0), AFFINE)
    (tmp_path / "masks").mkdir()
    [series] = Listing.of(tmp_path / "site").series
    write_seg(read_volume(series), LABEL, task, seg := tmp_path / "masks/01_dseg.dcm")
    label = save(tmp_path / "site/01/seg.nii", LABEL)
    for masks, truth in ((seg, label), (label, seg), (seg, seg), (seg.parent, tmp_path / "site")):
        assert set(dices(masks, truth)) == {1}
    assert task.title(task.classes[-1]) in fedpipeline.evaluate(seg, label).mean


def test_a_class_may_be_worded_otherwise_in_its_files_name(tmp_path):
    a_file_each("01_Hippocampus_R.nii", "01_Brain-Stem.nii", "01_edema_mask.nii")(tmp_path / "site")
    mask = save(tmp_path / "01_dseg.nii.gz", LABEL)
    assert dices(mask, tmp_path / "site", classes=["right_hippocampus", "brainstem", "oedema"]) == [1, 1, 1]


def test_a_case_whose_name_ends_in_seg_finds_its_label(tmp_path):
    save(tmp_path / "site/with_seg/label.nii", LABEL)
    assert dices(save(tmp_path / "masks/with_seg_dseg.nii.gz", LABEL).parent, tmp_path / "site") == [1, 1, 1]


def test_a_label_map_is_not_displaced_by_another_tools_tissue_maps(tmp_path):
    for name, voxels in {"T1w": IMAGE, "seg": LABEL, "gm": 0.6 * GM, "wm": 0.6 * WM}.items():
        save(tmp_path / f"site/01_{name}.nii", voxels)
    assert_reads_as_the_label(tmp_path / "site", tmp_path / "masks/01_dseg.nii.gz")


@pytest.mark.parametrize(
    ("affine", "cropped", "cause"),
    [
        (AFFINE + np.eye(4, k=3) * 5, False, "5.0 mm away"),
        (AFFINE + np.eye(4, k=3) * 0.5, True, "0.5 of a voxel away"),
        (AFFINE + np.eye(4, k=3) * 30, True, "outside it"),
        (AFFINE * [2, 1, 1, 1], True, "another size"),
    ],
)
def test_a_segmentation_off_its_scans_grid_is_refused(tmp_path, affine, cropped, cause):
    save(tmp_path / "01.nii", IMAGE)
    save_slicers(tmp_path / "01.seg.nrrd", [IN_BIDS_ORDER], NAMED, affine, cropped=cropped)
    [problem] = fedpipeline.check(tmp_path).problems
    assert "01.seg.nrrd is on another grid" in problem
    assert cause in problem


def test_a_cut_off_dicom_seg_is_named(tmp_path):
    seg = save_dicom_seg(tmp_path / "01/seg.dcm", save_series(tmp_path / "01/DICOM", IMAGE.clip(0), AFFINE), {"GM": GM})
    seg.write_bytes(seg.read_bytes()[:-500])
    assert "seg.dcm cannot be read" in fedpipeline.check(tmp_path).problems[0]
