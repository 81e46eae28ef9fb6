"""What each kind of sequence's values mean, and the scale on which networks see them."""

import json
import re
import unicodedata
from pathlib import Path

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.io.archives import ZippedFile
from fedpipeline.io.volume import Volume, without_suffix
from fedpipeline.tasks.sequences import Scaling

T1_CEILING = 2.0  # conformed intensity at which hot voxels are cut
MOST_NEGATIVE = 0.05  # the share of a weighted image that ringing from interpolation can leave under 0
DELAY_UNIT = 6.0  # seconds
# How many of each unit make a second, and how many make 10⁻³ mm²/s. DICOM writes units as UCUM does.
TICKS = {"s": 1, "ds": 10, "cs": 100, "ms": 1000}
ADC_TICKS = {"m2/s": 1e-9, "cm2/s": 1e-5, "mm2/s": 1e-3, "um2/ms": 1, "um2/s": 1000}
# The least and the most that the median of a brain can be, in standard units.
POSSIBLE = {"tmax": (0.1, 10), "ttp": (1, 100), "adc": (0.18, 5)}
NAMES = {"tmax": "a Tmax of {:.3g} s", "ttp": "a TTP of {:.3g} s", "adc": "an ADC of {:.3g} × 10⁻³ mm²/s"}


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


def in_standard_units(scaling: Scaling, voxels: np.ndarray, brain: np.ndarray, scan: Volume) -> np.ndarray:
    """Tmax and TTP in seconds, ADC in 10⁻³ mm²/s, a weighted image in medians of the brain, any other as stored."""
    image = np.nan_to_num(np.where(brain, voxels, 0).astype(np.float32), posinf=0, neginf=0)
    if scaling == "weighted" and np.count_nonzero(image < 0) > MOST_NEGATIVE * np.count_nonzero(image):
        # An offset or a z-score has moved the scanner's zero; the darkest voxel stands in for it.
        inside = image != 0
        image[inside] -= 1.0001 * image.min()
    positive = image[image > 0]
    if not image.any():
        raise InputError(f"{scan} is blank inside the brain. Export it again.")
    if not positive.size:
        return image
    median, high = np.percentile(positive, [50, 99]).tolist()
    if scaling == "weighted":
        return image / np.median(positive[positive > high / 5])  # noise in the air must not count
    if scaling == "quantitative":
        return image
    # Much of a brain may have a Tmax of exactly 0, which `median` leaves out.
    typical = float(np.median(image[brain & image.any((0, 1))])) if scaling == "tmax" else median
    least, most = POSSIBLE[scaling]
    stated = _stated_ticks(scaling, scan)
    if stated and least <= median / stated and typical / stated <= most:
        return image / stated
    # The usual units of an ADC lie so far apart that its values tell them, even against a wrong header.
    if (not stated or scaling == "adc") and (ticks := _likely_ticks(scaling, median, typical, high)):
        return image / ticks
    if stated:
        cause = f"would have {NAMES[scaling].format(median / stated)} in most of the brain in its stated unit"
    elif scaling == "tmax" and median < 80:
        cause = "could be in seconds or in tenths"
    else:
        cause = f"has a median of {median:.3g}, which fits none of the usual units"
    units = '"1e-5 mm2/s"}, or another power of ten' if scaling == "adc" else '"s"}, or "ds", "cs" or "ms"'
    raise InputError(f'{scan} {cause}. State its unit in {sidecar(scan.path)}: {{"Units": {units}.')


def _likely_ticks(scaling: Scaling, median: float, typical: float, high: float) -> float | None:
    """The one usual unit in which a map's values are plausible. Hundredths of a second must be stated."""
    if scaling == "adc":
        ticks = 1000.0 ** round(np.log10(median) / 3)
        return ticks if POSSIBLE["adc"][0] <= median / ticks <= POSSIBLE["adc"][1] else None
    if scaling == "ttp":
        return 1 if median <= 70 else 10 if median <= 700 else 1000 if 7000 < median <= 100_000 else None
    if median < 6 and high < 60:  # most of any brain has a Tmax under 6 s
        return 1
    if 8 <= typical < 80 and high < 600:
        return 10
    return 1000 if median >= 800 and typical < 8000 else None


def sidecar(path: Path) -> Path:
    """The JSON file that describes an image. That of a zip's member lies beside the zip."""
    if isinstance(path, ZippedFile):
        return path.archive.with_name("_".join(path.relative_to(path.archive.parent).parts) + ".json")
    return path.with_name(without_suffix(path.name) + ".json")


def _stated_ticks(scaling: Scaling, scan: Volume) -> float | None:
    """The unit in a BIDS sidecar, in a DICOM header, or the one that SPES is known to store Tmax in."""
    if (file := sidecar(scan.path)).is_file():
        try:
            unit = json.loads(file.read_bytes()).get("Units")
        except (ValueError, AttributeError) as error:
            raise InputError(f'{file} must be JSON, such as {{"Units": "s"}}. Correct it.') from error
        if unit is not None and (ticks := _ticks_in(str(unit), scaling)):
            return ticks
        if unit is not None and scaling != "adc":
            raise InputError(f'{file} must be JSON whose "Units" is one of {list(TICKS)}.')
    if scan.series:
        return _ticks_in(scan.series.unit, scaling)
    return TICKS["ds"] if scan.path.name.startswith("VSD.Brain.XX.O.MR_Tmax") else None


def _ticks_in(unit: str, scaling: Scaling) -> float | None:
    """For a unit such as `ms`, `10^-6 mm^2/s` or `10*-3.mm2/s`. None if it is not known."""
    plain = re.sub(r"[\s^]", "", unicodedata.normalize("NFKC", unit).lower()).replace("μ", "u").replace("−", "-")
    plain = re.sub(r"sec(ond)?s?$", "s", plain).replace("milli", "m").replace(".s-1", "/s")
    match = re.fullmatch(r"(?:[x×]?(?:10\*?|1e)(-\d\d?)[.*]?)?(.+)", plain)
    ticks = match and (ADC_TICKS if scaling == "adc" else TICKS).get(match[2])
    return ticks / 10.0 ** int(match[1] or 0) if match and ticks else None


def scale_for_network(scaling: Scaling, image: np.ndarray) -> np.ndarray:
    """Bring standard units near 1 by a fixed function, so that a threshold means the same in every scan."""
    if scaling == "ttp":  # counted from the brain's usual peak, not from the start of the scan
        image = np.where(image != 0, image - np.median(image[image != 0]), 0)
    return np.arcsinh(image / DELAY_UNIT if scaling in ("tmax", "ttp") else image)
