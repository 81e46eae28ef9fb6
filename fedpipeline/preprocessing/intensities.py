"""What each kind of sequence's values mean, and the scale on which networks see them."""

import json
from pathlib import Path

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.io.volume import without_suffix
from fedpipeline.tasks.sequences import Scaling

T1_CEILING = 2.0  # conformed intensity at which hot voxels are cut
MOST_NEGATIVE = 0.05  # the share of a weighted image that ringing from interpolation can leave under 0
DELAY_UNIT = 6.0  # seconds
TICKS = {"s": 1, "ds": 10, "ms": 1000}  # in a second


def foreground(voxels: np.ndarray) -> tuple[np.ndarray, float]:
    """What is not background, and the background's value.

    However tight the field of view around a brain, its corners lie outside. Where they disagree, the air is noisy or
    the scan is a crop from inside the brain, and only zeros are left out.
    """
    corners = np.nan_to_num(voxels[np.ix_(*[(0, -1)] * 3)], posinf=0, neginf=0)
    background = np.sort(corners, axis=None)[3]
    brain = voxels != (background if np.count_nonzero(corners == background) >= 4 else 0)
    if voxels.dtype.kind == "f":
        brain &= np.isfinite(voxels)
    return brain, float(background)


def scale_t1(voxels: np.ndarray, brain: np.ndarray, background: float, floor: float) -> np.ndarray:
    """0 for background, and 1 at about white matter: the 90th percentile of what is over `floor` times that level."""
    image = voxels.astype(np.float32, order="C")
    values = image[brain]
    zero, bright = zero_and_bright(values, background)
    if floor:
        bright = float(np.percentile(values[values >= min(zero + floor * (bright - zero), bright)], 90))
    image -= zero
    image /= bright - zero or 1
    image[~brain] = 0
    return image.clip(0, T1_CEILING, out=image)


def zero_and_bright(values: np.ndarray, background: float) -> tuple[float, float]:
    """The value of no signal, and the 90th percentile, from the `values` of a brain. It reorders them."""
    darkest, dark, bright = np.percentile(values, [0, 10, 90], overwrite_input=True).tolist()
    # An offset or a z-score has moved the scanner's zero; the darkest brain voxel stands in for it.
    return 0.0 if (background == 0 and dark > 0) or darkest == bright else darkest, bright


def in_standard_units(scaling: Scaling, voxels: np.ndarray, brain: np.ndarray, path: Path) -> np.ndarray:
    """Tmax and TTP in seconds, ADC in 10⁻³ mm²/s, a weighted image in medians of the brain, any other as stored."""
    image = np.nan_to_num(np.where(brain, voxels, 0).astype(np.float32), posinf=0, neginf=0)
    if scaling == "weighted" and np.count_nonzero(image < 0) > MOST_NEGATIVE * np.count_nonzero(image):
        # An offset or a z-score has moved the scanner's zero; the darkest voxel stands in for it.
        inside = image != 0
        image[inside] -= 1.0001 * image.min()
    positive = image[image > 0]
    if not image.any():
        raise InputError(f"{path} is blank inside the brain. Export it again.")
    if not positive.size:
        return image
    median, high = np.percentile(positive, [50, 99]).tolist()
    if scaling == "weighted":
        return image / np.median(positive[positive > high / 5])  # noise in the air must not count
    if scaling == "adc":
        return image / 1000.0 ** round(np.log10(median) / 3)
    if scaling == "ttp":
        return image / (_stated_ticks(path) or (1000 if median > 2000 else 10 if median > 70 else 1))
    if scaling == "tmax":
        return image / (_stated_ticks(path) or _tmax_ticks(image[brain & image.any((0, 1))], median, high, path))
    return image


def _tmax_ticks(covered: np.ndarray, median: float, high: float, path: Path) -> int:
    """Most of any brain has a Tmax under 6 s. `median` and `high` leave out the zeros, which `covered` holds."""
    if median < 6 and high < 60:
        return TICKS["s"]
    if np.median(covered) >= 8:
        return TICKS["ms" if median > 300 else "ds"]
    raise InputError(
        f"{path} could be in seconds or in tenths. Say which in {sidecar(path).name} beside it: "
        '{"Units": "s"} or {"Units": "ds"}.'
    )


def sidecar(path: Path) -> Path:
    return path.with_name(without_suffix(path.name) + ".json")


def _stated_ticks(path: Path) -> int | None:
    """The unit in a BIDS sidecar, or the one that SPES is known to store Tmax in."""
    if not sidecar(path).is_file():
        return TICKS["ds"] if path.name.startswith("VSD.Brain.XX.O.MR_Tmax") else None
    try:
        unit = json.loads(sidecar(path).read_bytes()).get("Units")
        return None if unit is None else TICKS[unit]
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f'{sidecar(path)} must be JSON whose "Units" is one of {list(TICKS)}.') from error


def scale_for_network(scaling: Scaling, image: np.ndarray) -> np.ndarray:
    """Bring standard units near 1 by a fixed function, so that a threshold means the same in every scan."""
    if scaling == "ttp":  # counted from the brain's usual peak, not from the start of the scan
        image = np.where(image != 0, image - np.median(image[image != 0]), 0)
    return np.arcsinh(image / DELAY_UNIT if scaling in ("tmax", "ttp") else image)
