"""Random MONAI transforms that turn a conformed subject into one training slice.

They work on NumPy arrays: MONAI's own wrap each result in a MetaTensor, which costs as much here as
the transform itself.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from monai.transforms import Randomizable, Transform

from fedpipeline.datasets.subjects import Subject
from fedpipeline.networks import ThreshNet
from fedpipeline.preprocessing.slices import AXIS, Plane, Slicing, Window, cut
from fedpipeline.tasks import TISSUES
from fedpipeline.training.transforms.skull_strips import WIDEST_RIM, with_rim
from fedpipeline.training.transforms.whole_scans import Item


class RandSliced(Randomizable, Transform):
    """Cut a slab and its label from a random plane: axial, coronal or sagittal, as `slicing` allows.

    A share `focus` of the slices is drawn through a voxel of the subject's rarest class, which is then
    given as `focus`. The rest are drawn by depth, `centring` above 1 favouring the middle.
    A share `rim` is given a rim of CSF, and a share `tight` is stripped down to its labels.
    With `patch`, only a square of that side is cut, and the slice to label is also given `whole`.
    """

    def __init__(
        self,
        slicing: Slicing,
        *,
        focus: float = 0.0,
        centring: float = 1.0,
        rim: float = 0.0,
        tight: float = 0.0,
        patch: int | None = None,
    ) -> None:
        self.slicing, self.focus, self.centring, self.rim, self.tight = slicing, focus, centring, rim, tight
        self.patch = patch
        self.windows: WeakKeyDictionary[Subject, dict[tuple[Plane, int], Window]] = WeakKeyDictionary()

    def __call__(self, data: Item) -> Item:
        plane = self.slicing.planes[self.R.randint(len(self.slicing.planes))]
        subject: Subject = data["subject"]
        image, (index, focus) = subject.image, self.draw(subject, plane)
        known, item = self.windows.setdefault(subject, {}), {}
        if (window := known.get((plane, index))) is None:
            window = known[plane, index] = self.slicing.window(image, plane, index)
        if self.patch:
            item["whole"] = cut(image[0], plane, index, window)[0]
            window = square_in(window, self.patch, focus, self.R, spare=WIDEST_RIM // 2 if self.rim else 0)
        item |= {
            "image": self.slicing.slab(image, plane, index, window),
            "label": cut(subject.label, plane, index, window)[0],
        }
        if self.rim or self.tight:
            self._strip_anew(item["image"], subject, plane, index, window)
        focus = focus and [place - side.start for place, side in zip(focus, window, strict=True)]
        if plane != "sagittal" and self.R.random() < 0.5:  # rows run from left to right
            item = {key: values[..., ::-1, :].copy() for key, values in item.items()}
            focus = focus and [len(item["label"]) - 1 - focus[0], focus[1]]
        return item if self.patch else {**item, "focus": focus}

    def draw(self, subject: Subject, plane: Plane) -> tuple[int, list[int] | None]:
        """A slice's index, and the row and column of its focus."""
        index = int(self.R.beta(self.centring, self.centring) * subject.shape[AXIS[plane]])
        if self.R.random() < self.focus and len(rare := subject.rarest_voxels):
            focus = rare[self.R.randint(len(rare))].tolist()
            return focus.pop(AXIS[plane]), focus
        return index, None

    def _strip_anew(self, slab: np.ndarray, subject: Subject, plane: Plane, index: int, window: Window) -> None:
        if (draw := self.R.random()) >= self.rim + self.tight:
            return
        slices = slab[: 2 * self.slicing.context + 1]
        whole = len(subject.files.task.classes) == len(TISSUES)  # or else the labels do not outline the brain
        tissue = (cut(subject.label, plane, index, window, self.slicing.context) if whole else slices) > 0
        slices[:] = with_rim(slices, tissue, self.R) if draw < self.rim else slices * tissue


def square_in(
    window: Window, size: int, focus: list[int] | None, random: np.random.RandomState, *, spare: int = 0
) -> Window:
    """A random square that holds `focus`, if there is one. It may reach `spare` pixels out of `window`."""
    sides = []
    for axis, side in enumerate(window):
        first = max(side.start - spare, 0)
        last = max(side.stop + spare - size, first)
        start = min(max(focus[axis] - random.randint(size), first), last) if focus else random.randint(first, last + 1)
        sides.append(slice(start, start + size))
    return sides[0], sides[1]


class RandTurnd(Randomizable, Transform):
    """With `enabled`, mirror a square patch along its columns, and transpose it, each half of the time."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled

    def __call__(self, data: Item) -> Item:
        mirror, transpose = self.R.random(2) < self.enabled / 2
        turned = {key: np.flip(data[key], -1) if mirror else data[key] for key in ("image", "label")}
        return {**data, **{key: (each.swapaxes(-1, -2) if transpose else each).copy() for key, each in turned.items()}}


class Observed(Transform):
    """Add ThreshNet's `view` of the whole slice, and its `maximum`."""

    def __init__(self, slicing: Slicing, threshnet: ThreshNet) -> None:
        self.centre, self.threshnet = slicing.context, threshnet

    def __call__(self, data: Item) -> Item:
        data = dict(data)
        whole = data.pop("whole", data["image"][self.centre])
        view, maximum = self.threshnet.observe(torch.from_numpy(whole[None, None]))
        return {**data, "view": view.numpy()[0], "maximum": maximum.numpy()[0]}


class RandPatchd(Randomizable, Transform):
    """Cut a square that holds the `focus`, if there is one. A slice that is too small is padded."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(self, data: Item) -> Item:
        data = dict(data)
        rows, columns = (slice(0, size) for size in data["label"].shape)
        square = square_in((rows, columns), self.size, data.pop("focus"), self.R)
        return data | {key: cut(data[key][..., None], "axial", 0, square)[0] for key in ("image", "label")}
