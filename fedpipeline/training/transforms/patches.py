"""Random MONAI transforms that turn a conformed subject into one training slice.

They work on NumPy arrays: MONAI's own wrap each result in a MetaTensor, which costs as much here as
the transform itself.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Randomizable, Transform

from fedpipeline.datasets.subjects import Subject
from fedpipeline.networks import ThreshNet
from fedpipeline.preprocessing.slices import AXIS, Plane, Slicing, Window, cut
from fedpipeline.tasks import Task
from fedpipeline.training.transforms.skull_strips import WIDEST_RIM, with_rim
from fedpipeline.training.transforms.whole_scans import Item


class RandSliced(Randomizable, Transform):
    """Cut a slab and its label from a random plane: axial, coronal or sagittal, as `slicing` allows.

    A share `focus` of the slices is drawn through a voxel of the subject's rarest class or, if `balanced`, of any of
    its classes alike. The rest are drawn by depth, `centring` above 1 favouring the middle.
    A share `rim` is given a rim of CSF, and a share `tight` is stripped down to its labels.
    With `patch`, only a square of that side is cut, and the slice to label is also given `whole`.
    Half are mirrored from left to right, with left and right classes exchanged, if the `task` allows it.
    `groups` says which classes the label cannot tell apart, as in `Subject`.
    """

    def __init__(
        self,
        slicing: Slicing,
        *,
        task: Task | None = None,
        focus: float = 0.0,
        balanced: bool = False,
        centring: float = 1.0,
        rim: float = 0.0,
        tight: float = 0.0,
        patch: int | None = None,
    ) -> None:
        self.slicing, self.focus, self.centring, self.rim, self.tight = slicing, focus, centring, rim, tight
        self.task, self.balanced, self.patch = task, balanced, patch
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
        item["groups"] = np.array(subject.groups, np.uint8)
        mirror_channels = (self.task or subject.files.task).mirror_channels
        # Unless the network is told the side, a sagittal slice looks the same in the mirror.
        if mirror_channels is not None and (plane != "sagittal" or self.slicing.sided) and self.R.random() < 0.5:
            return self._mirrored(item, plane, np.array(mirror_channels, np.uint8))
        return item

    def draw(self, subject: Subject, plane: Plane) -> tuple[int, list[int] | None]:
        """A slice's index, and the row and column of its focus."""
        index = int(self.R.beta(self.centring, self.centring) * subject.shape[AXIS[plane]])
        if self.R.random() < self.focus and (classes := subject.class_voxels):
            voxels = classes[self.R.randint(len(classes)) if self.balanced else 0].view()
            focus = voxels[self.R.randint(len(voxels))].tolist()
            return focus.pop(AXIS[plane]), focus
        return index, None

    def _mirrored(self, item: Item, plane: Plane, mirror_channels: np.ndarray) -> Item:
        """The same cut through the subject's mirror image."""
        groups, count = item.pop("groups"), self.slicing.image_channels
        if plane == "sagittal":
            slices = item["image"][:count].reshape(-1, len(self.slicing.sequences), *item["label"].shape)
            slices[:] = slices[::-1].copy()
        else:  # rows run from left to right
            item = {key: values[..., ::-1, :].copy() for key, values in item.items()}
        if self.slicing.sided:
            item["image"][count] *= -1
        return item | {"label": mirror_channels[item["label"]], "groups": mirror_channels[groups[mirror_channels]]}

    def _strip_anew(self, slab: np.ndarray, subject: Subject, plane: Plane, index: int, window: Window) -> None:
        if (draw := self.R.random()) >= self.rim + self.tight:
            return
        slices = slab[: 2 * self.slicing.context + 1]
        # Labels outline the brain only if all of its tissues are drawn.
        outlined = np.count_nonzero(subject.groups) == len(subject.files.task.fixed_classes)
        tissue = (cut(subject.label, plane, index, window, self.slicing.context) if outlined else slices) > 0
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


class RandWarpd(Randomizable, Transform):
    """Turn and zoom half of the square patches, and shift the position that each is told, as a head's pose does.

    Args:
        rotation: the standard deviation of the angle, in radians.
        zoom: that of the logarithm of each axis's scale.
        shift: that of each position channel, which runs from -1 to 1.
    """

    def __init__(self, slicing: Slicing, *, rotation: float, zoom: float, shift: float) -> None:
        self.slicing, self.rotation, self.zoom, self.shift = slicing, rotation, zoom, shift

    def __call__(self, data: Item) -> Item:
        image, label = data["image"], data["label"]
        position = image[self.slicing.image_channels :]
        position += self.R.normal(0, self.shift, (len(position), 1, 1)).astype(np.float32)
        if self.R.random() < 0.5:
            return data
        angle, scales = self.R.normal(0, self.rotation), np.exp(self.R.normal(0, self.zoom, 2))
        turn = np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0]]) * [*scales, 0]
        grid = F.affine_grid(torch.from_numpy(turn[None]).float(), [1, 1, *label.shape], align_corners=False)

        def warped(values: np.ndarray, mode: str) -> np.ndarray:
            return F.grid_sample(torch.from_numpy(values)[None].float(), grid, mode, "border", False)[0].numpy()

        return {**data, "image": warped(image, "bilinear"), "label": warped(label[None], "nearest")[0].astype(np.uint8)}


class Observed(Transform):
    """Add ThreshNet's `view` of the whole slice, and its `maximum`."""

    def __init__(self, slicing: Slicing, threshnet: ThreshNet) -> None:
        self.threshnet = threshnet  # stored configs also pass `slicing`

    def __call__(self, data: Item) -> Item:
        view, maximum = self.threshnet.observe(torch.from_numpy(data["whole"][None, None]))
        return {**data, "view": view.numpy()[0], "maximum": maximum.numpy()[0]}
