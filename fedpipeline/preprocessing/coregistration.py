"""Undoing the head's movement between two sequences of one case."""

import numpy as np
from nibabel import affines
from scipy import ndimage
from scipy.spatial.transform import Rotation

from fedpipeline.io.volume import RAS_TO_LPS, Volume, as_itk
from fedpipeline.preprocessing.intensities import foreground

LEAST_MOVE_MM = 1.0  # a smaller one is not worth the blur of resampling
MOST_MOVE_MM = 40.0  # a larger one is another subject, or a failure
LEAST_GAIN = 1.02  # in mutual information
SAMPLES, BINS = 40_000, 24


def movement(scan: Volume, first: Volume, brain: np.ndarray) -> np.ndarray | None:
    """The rigid map from places in `first` to those in `scan` (RAS, mm), or None if the headers already agree.

    `brain` is on the grid of `first`. ITK's answer is taken only if the sequences then match clearly better.
    """
    if scan.voxels.shape == first.voxels.shape and np.allclose(scan.affine_mm, first.affine_mm, atol=0.01):
        ours, theirs = foreground(first.voxels)[0], foreground(scan.voxels)[0]
        if ours.mean() < 0.8 and np.count_nonzero(ours ^ theirs) < 0.01 * np.count_nonzero(ours):
            return None  # stripped by one mask
    fixed, moving = _levelled(first), _levelled(scan)
    region = np.argwhere(ndimage.maximum_filter(brain, np.round(16 / first.spacing).astype(int) | 1))
    random = np.random.default_rng(0)
    near = region[random.integers(len(region), size=SAMPLES)] + random.uniform(-0.5, 0.5, (SAMPLES, 3))
    places, seen = affines.apply_affine(first.affine_mm, near), ndimage.map_coordinates(fixed, near.T, order=1)

    def match(move: np.ndarray) -> float:
        indices = affines.apply_affine(np.linalg.inv(scan.affine_mm) @ move, places)
        return _mutual_information(seen, ndimage.map_coordinates(moving, indices.T, order=1))

    still, centre = match(np.eye(4)), places.mean(0)
    nudges = [_rigid(step[:3], step[3:], centre) for step in np.vstack([np.eye(6), -np.eye(6)]) * 2 * LEAST_MOVE_MM]
    if all(match(nudge) < still for nudge in nudges):
        return None
    move = _registered(as_itk(fixed, first.affine_mm), as_itk(moving, scan.affine_mm), centre)
    distance = np.linalg.norm(affines.apply_affine(move, places) - places, axis=1).mean()
    return move if LEAST_MOVE_MM < distance < MOST_MOVE_MM and match(move) > LEAST_GAIN * still else None


def _levelled(scan: Volume) -> np.ndarray:
    """From 0 for the background to 1, without outliers, and blurred so that noise does not steer."""
    filled = foreground(scan.voxels)[0]
    low, high = np.percentile(scan.voxels[filled], [1, 99]).tolist() if filled.any() else (0, 1)
    levels = np.where(filled, 0.2 + 0.8 * ((scan.voxels - low) / (high - low or 1)).clip(0, 1), 0)
    return np.asarray(ndimage.gaussian_filter(levels.astype(np.float32), 1.5 / scan.spacing))


def _mutual_information(first: np.ndarray, second: np.ndarray) -> float:
    joint = np.histogram2d(first, second, BINS, [(0, 1.001)] * 2)[0] / len(first)
    filled = joint > 0
    return float(joint[filled] @ np.log(joint[filled] / np.outer(joint.sum(1), joint.sum(0))[filled]))


def _rigid(degrees: np.ndarray, shift: np.ndarray, centre: np.ndarray) -> np.ndarray:
    turn = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    return np.asarray(affines.from_matvec(turn, centre - turn @ centre + shift))


def _registered(fixed: object, moving: object, centre: np.ndarray) -> np.ndarray:
    import SimpleITK

    transform = SimpleITK.Euler3DTransform((RAS_TO_LPS[:3, :3] @ centre).tolist())
    method = SimpleITK.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # sums in one order, so that a case always gets the same answer
    method.SetInitialTransform(transform, inPlace=True)
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    voxels = fixed.GetNumberOfPixels()  # type: ignore[attr-defined]
    method.SetMetricSamplingPercentage(min(SAMPLES / voxels, 1), seed=1)
    method.SetInterpolator(SimpleITK.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 0.02, 100, relaxationFactor=0.7)
    method.SetOptimizerScales([60.0**2] * 3 + [1.0] * 3)  # a radian moves the cortex by about 60 mm
    method.SetShrinkFactorsPerLevel([2, 1])
    method.SetSmoothingSigmasPerLevel([4, 0])
    try:
        method.Execute(fixed, moving)
    except RuntimeError:  # the two do not overlap, which the caller refuses
        return np.eye(4)
    turn, pivot = np.reshape(transform.GetMatrix(), (3, 3)), np.array(transform.GetCenter())
    return RAS_TO_LPS @ affines.from_matvec(turn, pivot - turn @ pivot + transform.GetTranslation()) @ RAS_TO_LPS
