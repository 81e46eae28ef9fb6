"""The trace and the ADC of diffusion-weighted images, and the `.bval` that goes with a 4-D file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedpipeline.errors import InputError

USUAL_B = 1000  # s/mm²; that of a clinical DWI of the brain
SHELL_WIDTH = 50  # scanners give 995 or 1005 for a nominal 1000
MOST_BASELINE_B = 200  # an image that is weighted no more than this stands for b=0


@dataclass(frozen=True)
class ComputedAdc:
    """The ADC map that is yet to be computed from the 4-D file `dwi`."""

    dwi: Path

    def __str__(self) -> str:
        return f"the ADC computed from {self.dwi}"


def shell_of(b_value: float) -> float:
    return float(SHELL_WIDTH * round(b_value / SHELL_WIDTH))


def distance_from_usual(b_value: float) -> tuple[bool, float, float]:
    """It sorts b-values by how well they serve as the DWI: weighted ones first, by their nearness to the usual one."""
    return b_value <= MOST_BASELINE_B, abs(b_value - USUAL_B), -b_value


def trace_of(directions: Iterable[np.ndarray]) -> np.ndarray:
    """The geometric mean of images of one b-value. They are taken one at a time.

    A direction whose signal was rounded to 0 is left out at that voxel, where it would make a hole in the ventricles.
    """
    logarithms, counts = np.zeros((), np.float32), np.zeros((), np.float32)
    for image in directions:
        logarithms = logarithms + np.log(np.where(image > 0, image, 1), dtype=np.float32)
        counts = counts + (image > 0)
    return np.where(counts > 0, np.exp(logarithms / np.maximum(counts, 1)), 0)


def adc_of(baseline: np.ndarray, trace: np.ndarray, b_difference: float) -> np.ndarray:
    """In 10⁻³ mm²/s, and 0 where either image has no signal."""
    with np.errstate(divide="ignore", invalid="ignore"):
        adc = np.log(np.divide(baseline, trace, dtype=np.float32)) * (1000 / b_difference)
    return np.asarray(np.nan_to_num(adc, posinf=0, neginf=0).clip(0), np.float32)


def bval_of(image: Path) -> Path | None:
    """The file of an image's b-values: the one of its name or, in BIDS, a `dwi.bval` further up."""
    stem = re.sub(r"\.\w+(\.gz)?$", "", image.name, flags=re.IGNORECASE)
    own = [image.with_name(stem + suffix) for suffix in (".bval", ".bvals")]
    is_bids = stem.startswith("sub-") and stem.endswith("_dwi")
    shared = [folder / "dwi.bval" for folder in image.absolute().parents[:4]] if is_bids else []
    return next(filter(Path.is_file, own + shared), None)


def read_b_values(bval: Path) -> np.ndarray:
    try:
        values = np.array(re.findall(r"[^\s,;]+", bval.read_text("utf-8-sig")), float)
    except ValueError as error:
        raise InputError(f"{bval} must hold a b-value for each volume, as in `0 1000 1000` ({error}).") from error
    if not values.size or not np.isfinite(values).all() or values.min() < 0:
        raise InputError(f"{bval} must hold a b-value for each volume, as in `0 1000 1000`.")
    return values


def split_volumes(b_values: np.ndarray) -> tuple[list[int], list[int]]:
    """The indices of the volumes that stand for b=0, and of those that make the DWI. Either may be empty."""
    shells = np.array([shell_of(each) for each in b_values])
    baseline = (shells == shells.min()) & (shells <= MOST_BASELINE_B)
    weighted = (shells == min(shells, key=distance_from_usual)) & (shells > MOST_BASELINE_B)
    return np.flatnonzero(baseline).tolist(), np.flatnonzero(weighted).tolist()
