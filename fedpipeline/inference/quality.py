"""Whether a tissue mask can be believed."""

from collections.abc import Mapping

import numpy as np

from fedpipeline.imaging.conform import Geometry
from fedpipeline.tasks import title

BRAIN_ML = (700, 2400)  # a stripped brain, from a child's to a large adult's with a rim of CSF
MOST_FILL = 0.7  # of its bounding box; a brain fills about half, a head with noise around it nearly all
TISSUE_SHARE = {"gm": (0.25, 0.8), "wm": (0.15, 0.6)}  # of that volume


def doubt(volumes: Mapping[str, float], image: np.ndarray, geometry: Geometry, voxel_ml: float) -> str | None:
    """Why these mL per class are implausible for this conformed T1, or None."""
    fill = np.count_nonzero(image) / image.size
    foreground_ml = fill * np.prod([side.stop - side.start for side in geometry.box]) * voxel_ml
    if fill > MOST_FILL:
        return "the scan has no empty background. Strip the skull first."
    low, high = BRAIN_ML
    if not low <= foreground_ml <= high:
        return (
            f"the scan shows {foreground_ml:.0f} mL, but a brain has {low} to {high}. "
            "Strip the skull first, and check the voxel size in the header."
        )
    if _depth_contrast(image[0]) <= 1:
        return "what lies under the cortex is no brighter than the cortex, as it would be on a T1. Check the sequence."
    for name, (least, most) in TISSUE_SHARE.items():
        if name in volumes and not least <= (share := volumes[name] / foreground_ml) <= most:
            return (
                f"{title(name)} fills {share:.0%} of the brain, not {least:.0%} to {most:.0%}. Check that it is a T1."
            )
    return None


def _depth_contrast(image: np.ndarray) -> float:
    """The brightest tissue 12 to 24 voxels deep, white matter, over that 3 to 9 deep, mostly grey."""
    coarse = image[::3, ::3, ::3]
    inside, depth = coarse > 0, np.zeros(coarse.shape, int)
    for _ in range(9):  # peel it; importing SciPy would take longer
        depth += inside
        padded = np.pad(inside, 1)
        inside = np.all([np.roll(padded, step, axis) for axis in range(3) for step in (-1, 0, 1)], 0)[1:-1, 1:-1, 1:-1]
    outer, deep = coarse[(depth >= 2) & (depth <= 3)], coarse[(depth >= 5) & (depth <= 8)]
    return float(np.percentile(deep, 90) / np.percentile(outer, 90)) if deep.size else 0.0
