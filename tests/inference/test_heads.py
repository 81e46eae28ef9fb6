"""Whole heads, and brains stripped in different ways."""

import tarfile
from dataclasses import replace

import nibabel as nib
import numpy as np
import pydicom
import pytest
from PIL import Image
from scipy import ndimage

import fedpipeline
from fedpipeline.io.volume import read_volume
from fedpipeline.preprocessing.brain_extraction import find_brain
from fedpipeline.preprocessing.conform import conform, restore_map
from fedpipeline.preprocessing.resampling import bounding_box
from fedpipeline.tasks import TISSUE, task_named
from tests.phantoms import dice, save, voxels_of

UNSEEN = "studyforrest_oblique_2x_downsampled"


@pytest.fixture(scope="module")
def head(brain, tmp_path_factory):
    """The simulated brain in CSF, skull, scalp and noisy air, beside its label."""
    scan, folder = read_volume(brain), tmp_path_factory.mktemp("head")
    voxels, label = (np.pad(each, 12) for each in (scan.voxels, voxels_of(brain.with_name("west-01_seg.nii.gz"))))
    depth = ndimage.distance_transform_edt(voxels == 0, scan.spacing)
    layers = np.interp(depth, [0, 2, 3, 7, 8, 13, 14], [0.2, 0.2, 0.05, 0.05, 1.1, 0.8, 0]) * scan.voxels.max()
    noise = np.random.default_rng(0).normal(0, 0.015 * scan.voxels.max(), voxels.shape)
    save(folder / "01_seg.nii", label, scan.affine)
    return save(folder / "01.nii", np.where(voxels > 0, voxels, np.abs(layers + noise)).astype(np.int16), scan.affine)


def assert_alike(first, second):
    for name, value, least in (("gm", 2, 0.93), ("wm", 3, 0.95)):
        assert dice(voxels_of(first.mask) == value, voxels_of(second.mask) == value) >= least
        assert first.volumes[name] == pytest.approx(second.volumes[name], rel=0.03)


def test_a_head_gives_the_mask_of_its_brain_and_can_be_trained_on(brain, head, tmp_path):
    stripped = save(tmp_path / "stripped.nii", np.pad(voxels_of(brain), 12), nib.load(head).affine)
    whole, bare = fedpipeline.segment([head, stripped], tmp_path)
    assert whole.problem is None
    assert_alike(whole, bare)
    assert np.count_nonzero(voxels_of(whole.mask)[~ndimage.binary_dilation(voxels_of(stripped), iterations=4)] > 1) < 50
    checked = fedpipeline.check(head.parent)
    assert (checked.problems, checked.cases[0].skull) == ([], True)


def test_stroke_sequences_with_skull_are_masked(brain, head):
    scan, inside = read_volume(head), np.pad(voxels_of(brain), 12) > 0
    dwi = replace(scan, voxels=np.where(inside, 5000 - scan.voxels / 2, scan.voxels / 2))
    task = task_named("stroke", channels={"dwi": None, "flair": None}, classes=["lesion"])
    image, geometry = conform([dwi, scan], task)
    for channel in image:
        kept = restore_map((channel != 0).astype(np.float32), geometry) > 0.5
        assert kept[inside].mean() > 0.99
        assert kept[~ndimage.binary_dilation(inside, iterations=5)].mean() < 0.002


def test_an_unseen_real_head_is_stripped_well_and_a_stripped_one_is_left_alone(real_data):
    scan = read_volume(real_data / f"odd/{UNSEEN}.nii.gz")
    reference = voxels_of(real_data / f"odd/brain_masks/{UNSEEN}_mask.nii.gz") > 0
    box = bounding_box(reference, 2)
    assert dice(find_brain(scan, TISSUE).mask, reference) > 0.965
    assert dice(find_brain(replace(scan, voxels=scan.voxels[box]), TISSUE).mask, reference[box]) > 0.96
    rim = ndimage.binary_dilation(reference, iterations=2)
    assert not find_brain(replace(scan, voxels=scan.voxels * rim), TISSUE).extracted


def test_real_volumes_do_not_depend_on_the_strip(real_data, tmp_path):
    scan = read_volume(real_data / f"odd/{UNSEEN}.nii.gz")
    rim = voxels_of(real_data / f"odd/brain_masks/{UNSEEN}_mask.nii.gz") > 0
    strips = {"rim": rim, "tight": ndimage.binary_erosion(rim)}
    scans = [save(tmp_path / f"{name}.nii", scan.voxels * mask, scan.affine) for name, mask in strips.items()]
    assert_alike(*fedpipeline.segment(scans, tmp_path))


def test_a_real_series_goes_to_a_mask_a_seg_and_an_overlay(real_data, tmp_path, cli):
    with tarfile.open(real_data / "odd/dicom_t1_studyforrest.tar.xz") as archive:
        archive.extractall(tmp_path / "in", filter="data")
    assert cli("segment", tmp_path / "in", "--out", tmp_path / "t1.dcm", "--overlay").returncode == 0
    mask, seg = voxels_of(tmp_path / "t1.nii.gz"), pydicom.dcmread(tmp_path / "t1.dcm")
    assert mask.shape == (274, 384, 384)
    assert np.count_nonzero(seg.pixel_array) == np.count_nonzero(mask) > 4e6
    assert Image.open(tmp_path / "t1.png").width > 1000
