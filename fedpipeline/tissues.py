"""The tissue classes, darkest on T1 first."""

from collections.abc import Sequence

import numpy as np

VALUES = {"csf": 1, "gm": 2, "wm": 3}
NAMES = {"csf": "ventricular CSF", "gm": "grey matter", "wm": "white matter"}


def mask_values(classes: Sequence[str]) -> np.ndarray:
    """The value that a mask holds for each output channel of a model, the background first."""
    return np.array([0, *(VALUES[name] for name in classes)], np.uint8)
