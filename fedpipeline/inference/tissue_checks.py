"""What a mask of structures tells of its scan: whether its contrast fits its sequence, and how clear it is."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedpipeline.tasks import Task
from fedpipeline.tasks.sequences import DARK_TO_BRIGHT, name_for_users
from fedpipeline.tasks.structures import VENTRICLES

LOOK_ALIKES = {"t1": "a T1", "t2": "a T2 or an ADC map", "flair": "a FLAIR or a DWI"}
WHITE = ("left_cerebral_white_matter", "right_cerebral_white_matter")
CORTEX = ("left_cerebral_cortex", "right_cerebral_cortex")
LEAST_FLUID_CONTRAST = 0.15
CERTAIN = 0.97
# The most noise and unevenness, and the least confidence. They leave room for a thin cortex, which has little contrast.
# Grey and white matter differ least on a FLAIR.
LIMITS = {"t1": (0.55, 0.44, 0.815), "t1c": (0.6, 0.65, 0.805), "t2": (0.72, 0.7, 0.79), "flair": (2.0, 1.2, 0.82)}
STEP = 2  # every second voxel


@dataclass(frozen=True)
class Signs:
    """What the checks measure.

    Args:
        levels: the median brightness of the ventricles, the cortex and the cerebral white matter, by tissue.
        noise: how much white matter differs from its neighbours, along the axis where that is most.
        unevenness: how much it varies over the brain, on the side that lesions do not reach. Both are shares of the
            contrast between grey and white matter.
        confidence: the mean probability of the winning tissue, in grey and white matter.
    """

    levels: dict[str, float]
    noise: float
    unevenness: float
    confidence: float

    @classmethod
    def of(cls, brain: np.ndarray, voxels: np.ndarray, sample: np.ndarray, task: Task) -> Self:
        """`sample` holds the probabilities at the indices `voxels` of the conformed `brain`."""

        def channels(names: tuple[str, ...]) -> list[int]:
            return [task.classes.index(name) + 1 for name in names]

        def median(values: np.ndarray) -> float:
            return float(np.median(values)) if values.size else 0.0

        winners, values = sample.argmax(0), brain[tuple(voxels)]
        parts = {"csf": VENTRICLES, "gm": CORTEX, "wm": WHITE}
        where = {tissue: np.isin(winners, channels(names)) for tissue, names in parts.items()}
        levels = {tissue: median(values[each]) for tissue, each in where.items()}
        white = voxels[:, sample[channels(WHITE)].sum(0) > CERTAIN]
        contrast, last = max(abs(levels["wm"] - levels["gm"]), 1e-6), np.array(brain.shape)[:, None] - 1
        own, steps = brain[tuple(white)], STEP * np.eye(3, dtype=int)[:, :, None]
        beside = (brain[tuple(np.minimum(white + s, last))] + brain[tuple(np.maximum(white - s, 0))] for s in steps)
        noise = max(median(np.abs(each - 2 * own)) for each in beside) / contrast
        ranks = (70, 93) if levels["wm"] > levels["gm"] else (7, 30)
        unevenness = float(np.ptp(np.percentile(own, ranks))) / contrast if own.size else 0
        tissues = (np.arange(4)[:, None] == task.tissue_channels) @ sample
        confident = tissues.max(0)[tissues.argmax(0) > 1]
        return cls(levels, noise, unevenness, float(confident.mean()) if confident.size else 0)


def tissue_problem(signs: Signs, sequence: str) -> str | None:
    """Why the tissues of a scan with these signs cannot be measured, or None."""
    noise, unevenness, confidence = LIMITS[sequence]
    if problem := _contrast_problem(signs.levels, sequence):
        return problem
    if signs.noise <= noise and signs.unevenness <= unevenness and signs.confidence >= confidence:
        return None
    return (
        f"noise or motion hides the border between grey and white matter, or it is no {name_for_users(sequence)}. "
        "Look at the scan, and repeat it if you can."
    )


def _contrast_problem(levels: dict[str, float], sequence: str) -> str | None:
    if abs(levels["csf"] - levels["wm"]) < LEAST_FLUID_CONTRAST * levels["wm"]:
        return "the brain is of one even grey, as on a CT or a PD. Check the sequence."
    if (order := tuple(sorted(levels, key=levels.__getitem__))) == DARK_TO_BRIGHT[sequence]:
        return None
    taken = f"it was taken for a {name_for_users(sequence)}, but has the contrast of"
    if found := next((name for name in LOOK_ALIKES if DARK_TO_BRIGHT[name] == order), None):
        ending = found.upper() + "w" * (found != "flair")
        return (
            f"{taken} {LOOK_ALIKES[found]}. If it is a {found.upper()}, say so in its name, as in 01_{ending}.nii.gz."
        )
    return f"{taken} no T1, T2 or FLAIR. Check the sequence."
