"""Labels that do not lie where their scans' edges are."""

import shutil
from itertools import product

import nibabel as nib
import numpy as np
import pytest

import fedpipeline
from tests.phantoms import AFFINE, STROKE_AFFINE, phantom, save, stroke_phantom

IMAGE, LABEL = phantom()


def problem_of(folder, image, label, affine=AFFINE, name="T1w", **options):
    save(folder / f"01_{name}.nii", image, affine)
    save(folder / "01_seg.nii", label, affine)
    return "\n".join(fedpipeline.check(folder, **options).problems)


def shuffled(label):
    mixed = label.copy()
    mixed[label > 0] = np.random.default_rng(0).permutation(label[label > 0])
    return mixed


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (LABEL[::-1], "flipped from left to right"),
        (LABEL[::-1, ::-1], "flipped in both axial axes"),
        (LABEL[:, :, ::-1], "flipped upside down"),
        (np.roll(LABEL, 3, 0), "shifted by about 3 mm to the right"),
        (np.roll(LABEL, -2, 1), "shifted by about 3 mm to the back"),
        (np.roll(LABEL, (2, 2), (0, 2)), "shifted by about 3 mm to the right and top"),
        (shuffled(LABEL), "scattered at random"),
    ],
)
def test_a_label_that_does_not_fit_is_named(tmp_path, label, cause):
    problem = problem_of(tmp_path, IMAGE, label)
    assert "01_seg.nii (the label of" in problem
    assert cause in problem


def test_a_noisy_scan_and_a_label_that_is_one_voxel_off_pass(tmp_path):
    noisy = np.abs(IMAGE + np.random.default_rng(0).normal(0, 25, IMAGE.shape)) * (LABEL > 0)
    assert problem_of(tmp_path, np.float32(noisy), np.roll(LABEL, 1, 0)) == ""


@pytest.mark.parametrize("fault", ["shifted", "scattered"])
def test_a_lesion_that_does_not_fit_is_named(tmp_path, fault):
    scans, label = stroke_phantom(shape=(60, 66, 20))
    scattered = (np.random.default_rng(0).random(label.shape) < 0.1) & (scans["dwi"] > 0)
    lesion = np.uint8(np.roll(label == 2, 2, 0) if fault == "shifted" else scattered)
    options = {"task": "stroke", "channels": ["dwi"], "classes": ["lesion"]}
    assert fault in problem_of(tmp_path, scans["dwi"], lesion, STROKE_AFFINE, "dwi", **options)


def test_a_real_label_is_named_if_it_is_flipped_or_another_persons(real_data, tmp_path):
    scan, own, other = (
        nib.as_closest_canonical(nib.squeeze_image(nib.load(real_data / f"ibsr18/{name}.nii.gz")))
        for name in ("IBSR_07/IBSR_07", "IBSR_07/IBSR_07_seg", "IBSR_08/IBSR_08_seg")
    )
    for label, cause in ((own.get_fdata()[::-1], "flipped from left to right"), (other.get_fdata(), "follow none")):
        assert cause in problem_of(tmp_path, scan.get_fdata(dtype=np.float32), np.uint8(label.round()), scan.affine)


def test_a_lone_caudate_nucleus_is_not_moved_onto_its_ventricles_wall(real_data, tmp_path):
    scan, label = (nib.load(real_data / f"miccai2012/train/1000/1000_{name}.nii.gz") for name in ("T1w", "seg"))
    caudate = np.uint8(np.asarray(label.dataobj) == 37)
    assert problem_of(tmp_path, np.asarray(scan.dataobj), caudate, scan.affine, classes=["left_caudate"]) == ""


def test_the_real_hippocampi_that_fit_least_are_not_refused(real_data, tmp_path):
    for folder, number in product(("imagesTr", "labelsTr"), (42, 144, 177, 178, 235, 245, 329)):
        (tmp_path / folder).mkdir(exist_ok=True)
        shutil.copy(real_data / f"hippocampus/{folder}/hippocampus_{number:03}.nii.gz", tmp_path / folder)
    result = fedpipeline.check(tmp_path, classes=["anterior", "posterior"])
    assert (len(result.cases), result.problems) == (7, [])
