"""Whether a tissue mask can be believed."""

from collections.abc import Mapping

from fedpipeline.tissues import NAMES

BRAIN_ML = (700, 2400)  # a stripped brain, from a child's to a large adult's with a rim of CSF
TISSUE_SHARE = {"gm": (0.25, 0.8), "wm": (0.15, 0.6)}  # of that volume


def doubt(volumes: Mapping[str, float], foreground_ml: float) -> str | None:
    """Why the mask with these mL per class is implausible, or None."""
    low, high = BRAIN_ML
    if not low <= foreground_ml <= high:
        return (
            f"the scan shows {foreground_ml:.0f} mL, but a brain has {low} to {high}. "
            "Strip the skull first, and check the voxel size in the header."
        )
    for name, (least, most) in TISSUE_SHARE.items():
        if name in volumes and not least <= (share := volumes[name] / foreground_ml) <= most:
            return (
                f"{NAMES[name]} fills {share:.0%} of the brain, not {least:.0%} to {most:.0%}. Check that it is a T1."
            )
    return None
