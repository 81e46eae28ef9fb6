from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fedpipeline.errors import InputError
from fedpipeline.io.volume import Volume
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import conform, conform_label, restore
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.tasks import TISSUE
from tests.phantoms import AFFINE, dice, phantom

IMAGE, LABEL = phantom()


def conformed(voxels, affine=AFFINE):
    image, geometry = conform([Volume(voxels, affine, Path("scan.nii"))], TISSUE)
    return image[0], geometry


def passing_on(slabs):
    """A network whose classes are its input channels, raised so that none is negligible."""
    return np.concatenate([slabs[:, :1], slabs + 2], 1)


def dense(maps):
    return np.stack([maps.dense(channel) for channel in range(1, len(maps.parts) + 1)])


def test_all_48_axis_orders_conform_alike_and_restore_to_their_own_grid():
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        turn = np.column_stack([order, signs])
        scan, label = (nib.Nifti1Image(voxels, AFFINE).as_reoriented(turn) for voxels in (IMAGE, LABEL))
        image, geometry = conformed(np.asarray(scan.dataobj), scan.affine)
        np.testing.assert_array_equal(image, conformed(IMAGE)[0])
        np.testing.assert_array_equal(
            restore(ClassMaps.of_label(conform_label(label.dataobj, geometry)), geometry), label.dataobj
        )


@given(st.tuples(*[st.floats(0.5, 5)] * 3))
def test_a_label_survives_the_round_trip_at_any_voxel_size(spacing):
    scan, label = phantom(shape=tuple(round(70 / size) for size in spacing))
    image, geometry = conformed(scan, np.diag([*spacing, 1]))
    restored = restore(ClassMaps.of_label(conform_label(label, geometry)), geometry)
    assert all(35 < side < 85 for side in image.shape)
    assert min(dice(restored == value, label == value) for value in (1, 2, 3)) > 0.9


def test_enlarging_is_linear_interpolation():
    small, _ = conformed(IMAGE, np.eye(4))
    large, _ = conformed(IMAGE, np.diag([2, 2, 2, 1]))
    np.testing.assert_allclose(large, ndimage.zoom(small, 2, order=1, grid_mode=True, mode="nearest"), atol=1e-5)


def with_voxel(voxels, place, value):
    voxels = voxels.copy()
    voxels[place] = value
    return voxels


FLOORED = with_voxel(IMAGE, (22, 12, 20), 1)  # as in real scans, the darkest brain voxel is near zero
FORMS = {
    "times 275": FLOORED * 275.0,
    "over 1000": FLOORED / 1000,
    "big-endian": FLOORED.astype(">i2"),
    "NaN outside": np.where(FLOORED > 0, FLOORED, np.nan),
    "offset": FLOORED + 500,
    "negative background": np.where(FLOORED > 0, FLOORED, -1000),
    "z-scored": np.where(FLOORED > 0, (FLOORED - 70.5) / 20, 0),
    "padded": np.pad(FLOORED, 9),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_way_intensities_are_stored_changes_nothing(form):
    np.testing.assert_allclose(conformed(FORMS[form])[0], conformed(FLOORED)[0], atol=0.011)


def test_hot_voxels_change_neither_the_crop_nor_the_scale():
    scan, _ = phantom(shape=(90, 60, 90))
    hot, _ = conformed(with_voxel(with_voxel(scan, (0, 0, 0), 30000), (45, 30, 45), 30000))
    assert np.count_nonzero(hot != conformed(scan)[0]) == 1


@pytest.mark.parametrize(
    ("voxels", "affine", "cause"),
    [(IMAGE * 0, AFFINE, "is blank"), (IMAGE, np.diag([1000, 1000, 1000, 1]), "Check the voxel size")],
)
def test_a_scan_without_a_brain_is_refused(voxels, affine, cause):
    with pytest.raises(InputError, match=cause):
        conformed(voxels, affine)


@given(st.lists(st.sampled_from(["axial", "coronal", "sagittal"]), min_size=1, unique=True), st.integers(1, 9))
def test_slices_of_any_planes_join_into_the_volume_again(planes, batch):
    image, _ = conformed(IMAGE)
    joined = dense(Slicing(planes=planes, context=1, position=True).predict(image[None], passing_on, batch=batch)) - 2
    np.testing.assert_allclose(joined[1], image, atol=1e-6)
    assert (np.diff(joined[-2], axis=1) > 0).all()
    assert (np.diff(joined[-1], axis=2) > 0).all()
    np.testing.assert_allclose(joined[-3], joined[-3, ::-1], atol=1e-6)


def test_mirror_images_are_turned_back_before_they_are_averaged():
    image = conformed(IMAGE)[0][None]
    slicing = Slicing(planes=["axial"], mirrored=True)
    np.testing.assert_allclose(dense(slicing.predict(image, passing_on, batch=4)) - 2, image, atol=1e-6)
    shifted = dense(slicing.predict(image, lambda slabs: passing_on(np.roll(slabs, 1, 2)), batch=4)) - 2
    np.testing.assert_allclose(shifted[:, 1:-1], (image[:, :-2] + image[:, 2:]) / 2, atol=1e-6)


@given(st.integers(0, 999), st.sampled_from([["coronal"], ["axial", "sagittal"]]), st.booleans())
def test_cropping_skips_background_and_changes_no_voxel(seed, planes, mirrored):
    random, image, seen = np.random.default_rng(seed), np.zeros((1, 45, 38, 41), np.float32), []
    for corner in random.integers(0, 38, (2, 3)):
        image[0, *(slice(start, start + random.integers(1, 9)) for start in corner)] = random.uniform(0.1, 1)

    def network(slabs):
        seen.append(slabs[:, 0].size)
        return np.stack([1 - slabs[:, 1], slabs[:, 1] * (1 + slabs[:, 3]), slabs[:, 1] * (2 + slabs[:, 5])], 1)

    slicing = Slicing(planes=planes, context=1, position=True, mirrored=mirrored)
    whole, pixels = dense(slicing.predict(image, network, batch=3)), sum(seen)
    np.testing.assert_allclose(dense(replace(slicing, cropped=True).predict(image, network, batch=3)), whole, atol=1e-6)
    assert sum(seen) - pixels < pixels / 2


@pytest.mark.parametrize("mirror_channels", [(0, 2, 1), None])
def test_a_mirror_image_never_mixes_left_and_right(mirror_channels):
    def network(slabs):
        brain, across = slabs[:, 0] > 0, slabs[:, 1]
        return np.stack([~brain, brain & (across < 0), brain & (across > 0)], 1).astype(np.float32)

    image = np.random.default_rng(0).uniform(-1, 1, (1, 8, 8, 8)).clip(0)
    slicing = Slicing(planes=["axial", "sagittal"], sided=True, mirrored=True, mirror_channels=mirror_channels)
    left, right = dense(slicing.predict(image, network, batch=4))
    np.testing.assert_array_equal(np.concatenate([left[:4], right[4:]]), image[0] > 0)
