"""What a model reads and what it labels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

TaskName = Literal["tissue", "stroke"]
BUNDLES = {
    "tissue": ("threshnet", "refiner"),
    "stroke": ("sumnet_fantom",),
}  # in training order; the last gives the mask
TISSUES = {"csf": 1, "gm": 2, "wm": 3}  # darkest on T1 first
TISSUE_TITLES = {"csf": "ventricular CSF", "gm": "grey matter", "wm": "white matter"}
ALIASES = {
    "csf": r"(ventricular)?(csf|cerebrospinalfluid)|ventricles?",
    "gm": r"gm|gr[ae]y(matter)?",
    "wm": r"wm|white(matter)?",
    "t1": r"t1w?|mri?|mprage",
}
COLOURS = ((86, 180, 233), (230, 159, 0), (0, 158, 115), (204, 121, 167), (240, 228, 66))  # for colour-blind eyes too
FINE_TUNING_RATE = 0.2  # of the learning rate, where training starts from trained weights
RULE = re.compile(r"\s*(\w+)\s*([<>])\s*([-−]?\d+(?:\.\d+)?)\s*s?\s*")


@dataclass(frozen=True, kw_only=True)
class Task:
    """A task with its sequences and classes, as the top-level keys of a bundle's configs give them.

    Args:
        channels: each sequence's name and its file pattern, or None to find it by its name.
        label: the label's file pattern, or one for each class, or None to find it by its name.
        rule: a threshold on one channel, such as "tmax > 6", that validation reports beside the model.
        slice_size: the side, in pixels, that axial slices are resized to, or None to keep their scale.
        scale_floor: a T1's scale ignores voxels under this share of its white matter, such as a rim of CSF.
    """

    name: TaskName
    classes: Sequence[str]
    channels: Mapping[str, str | None]
    label: str | Mapping[str, str] | None = None
    rule: str | None = None
    slice_size: int | None = None
    scale_floor: float = 0.0

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        keys = ("classes", "channels", "label", "rule", "slice_size", "scale_floor")
        return cls(name=config["task_name"], **{key: config[key] for key in keys if key in config})

    @property
    def values(self) -> dict[str, int]:
        """The value that masks hold for each class."""
        return {name: TISSUES[name] if self.name == "tissue" else index for index, name in enumerate(self.classes, 1)}

    @property
    def mask_values(self) -> np.ndarray:
        """The same for each output channel of a model, the background first."""
        return np.array([0, *self.values.values()], np.uint8)

    @property
    def usual_labels(self) -> dict[str, list[int]]:
        """The values that labels hold for each class, where a site does not say."""
        if self.name == "tissue":
            return {name: [value] for name, value in TISSUES.items()}
        return {name: [value, 255] if len(self.classes) == 1 else [value] for name, value in self.values.items()}

    def by_rule(self, sequences: Mapping[str, np.ndarray]) -> np.ndarray:
        """The rule's lesion mask, from sequences in their standard units."""
        match = RULE.fullmatch(self.rule or "")
        assert match
        channel, sign, threshold = match.groups()
        threshold = threshold.replace("−", "-")
        return sequences[channel] > float(threshold) if sign == ">" else sequences[channel] < float(threshold)


def meant(text: str, names: Iterable[str]) -> str | None:
    """The one of `names` that a person's wording stands for, such as "gm" for "Gray Matter"."""
    plain = re.sub(r"[\W_]", "", text.lower())
    return next((name for name in names if re.fullmatch(ALIASES.get(name, name.lower().replace("_", "")), plain)), None)


def colour_of(value: int) -> tuple[int, int, int]:
    """The colour of a mask's value, in overlays, the report and a DICOM SEG."""
    return COLOURS[(value - 1) % len(COLOURS)]


def title(name: str) -> str:
    """A class's name as users read it."""
    return TISSUE_TITLES.get(name, name.replace("_", " "))


TISSUE = Task(name="tissue", classes=tuple(TISSUES), channels={"t1": None}, scale_floor=0.6)
