"""Random MONAI transforms that turn a conformed subject into one training slice.

They work on NumPy arrays: MONAI's own wrap each result in a MetaTensor, which costs as much here as
the transform itself.
"""

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Randomizable, Transform

from fedpipeline.imaging.slices import AXIS, Plane, Slicing, stacked
from fedpipeline.imaging.subjects import Subject
from fedpipeline.networks import ThreshNet
from fedpipeline.tasks import TISSUES
from fedpipeline.training.scans import Item
from fedpipeline.training.strips import with_rim


class RandSliced(Randomizable, Transform):
    """Cut a slab and its label from a random plane: axial, coronal or sagittal, as `slicing` allows.

    A share `focus` of the slices is drawn through a voxel of the subject's rarest class, which is then
    given as `focus`. The rest are drawn by depth, `centring` above 1 favouring the middle.
    A share `rim` is given a rim of CSF, and a share `tight` is stripped down to its labels.
    """

    def __init__(
        self, slicing: Slicing, *, focus: float = 0.0, centring: float = 1.0, rim: float = 0.0, tight: float = 0.0
    ) -> None:
        self.slicing, self.focus, self.centring, self.rim, self.tight = slicing, focus, centring, rim, tight

    def __call__(self, data: Item) -> Item:
        plane = self.slicing.planes[self.R.randint(len(self.slicing.planes))]
        subject: Subject = data["subject"]
        labels, focus = stacked(subject.label, plane), None
        index = int(self.R.beta(self.centring, self.centring) * len(labels))
        if self.R.random() < self.focus and len(rare := subject.rarest_voxels):
            focus = rare[self.R.randint(len(rare))].tolist()
            index = focus.pop(AXIS[plane])
        slab = self.slicing.slab(subject.image, plane, index)
        label = np.zeros(slab.shape[1:], np.uint8)
        label[: labels.shape[1], : labels.shape[2]] = labels[index]
        if self.rim or self.tight:
            self._strip_anew(slab, subject, plane, index)
        if plane != "sagittal" and self.R.random() < 0.5:  # rows run from left to right
            slab, label = slab[:, ::-1], label[::-1]
            focus = focus and [len(label) - 1 - focus[0], focus[1]]
        return {"image": slab, "label": label, "focus": focus}

    def _strip_anew(self, slab: np.ndarray, subject: Subject, plane: Plane, index: int) -> None:
        if (draw := self.R.random()) >= self.rim + self.tight:
            return
        slices = slab[: 2 * self.slicing.context + 1]
        whole = len(subject.files.task.classes) == len(TISSUES)  # or else the labels do not outline the brain
        tissue = (self.slicing.slab(subject.label[None], plane, index)[: len(slices)] if whole else slices) > 0
        slices[:] = with_rim(slices, tissue, self.R) if draw < self.rim else slices * tissue


class RandScannerd(Randomizable, Transform):
    """Imitate another scanner. A share `thick` gets thick slices; the rest are standard deviations of logarithms."""

    def __init__(self, slicing: Slicing, *, gamma: float, gain: float, bias: float, thick: float = 0.0) -> None:
        self.thick = thick
        self.slices, self.spreads = 2 * slicing.context + 1, (gamma, gain, bias, bias)

    def __call__(self, data: Item) -> Item:
        image = np.ascontiguousarray(data["image"])
        gamma, gain, down, across = np.exp(self.R.normal(0, self.spreads)).tolist()
        rows, columns = (np.linspace(-1, 1, size, dtype=np.float32) for size in image.shape[1:])
        intensities = torch.from_numpy(image[: self.slices])
        # Zeros make `pow` take its slow path.
        intensities.copy_(intensities.clamp(min=1e-6).log_().mul_(gamma).exp_().mul_(intensities > 0))
        image[: self.slices] *= gain * down ** rows[:, None] * across**columns
        if self.thick and self.R.random() < self.thick:
            intensities.copy_(self._thickened(intensities))
        return {**data, "image": image}

    def _thickened(self, slices: torch.Tensor) -> torch.Tensor:
        """As if acquired 2 to 5 times as thick along one axis, and conformed again."""
        shape, axis = list(slices.shape), self.R.randint(3)
        shape[axis] = max(round(shape[axis] / self.R.uniform(2, 5)), min(shape[axis], 2))
        thinned = F.interpolate(slices[None, None], shape, mode="area")
        return F.interpolate(thinned, slices.shape, mode="trilinear")[0, 0]


class RandTurnd(Randomizable, Transform):
    """With `enabled`, mirror a square patch along its columns, and transpose it, each half of the time."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled

    def __call__(self, data: Item) -> Item:
        mirror, transpose = self.R.random(2) < self.enabled / 2
        turned = {key: np.flip(data[key], -1) if mirror else data[key] for key in ("image", "label")}
        return {**data, **{key: (each.swapaxes(-1, -2) if transpose else each).copy() for key, each in turned.items()}}


class Observed(Transform):
    """Add ThreshNet's `view` of the whole slice and its `maximum`, before a patch is cut."""

    def __init__(self, slicing: Slicing, threshnet: ThreshNet) -> None:
        self.centre, self.threshnet = slicing.context, threshnet

    def __call__(self, data: Item) -> Item:
        view, maximum = self.threshnet.observe(torch.from_numpy(data["image"][None, self.centre, None]))
        return {**data, "view": view[0], "maximum": maximum[0]}


class RandPatchd(Randomizable, Transform):
    """Cut a square that holds the `focus`, if there is one. A slice that is too small is padded."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(self, data: Item) -> Item:
        data = dict(data)
        focus, image, label = data.pop("focus"), data["image"], data["label"]
        room = np.array(label.shape) - self.size
        if room.min() < 0:
            padding = [(0, max(-spare, 0)) for spare in room]
            image, label, room = np.pad(image, [(0, 0), *padding]), np.pad(label, padding), room.clip(0)
        corner = (
            self.R.randint(room + 1) if focus is None else (focus - self.R.randint(self.size, size=2)).clip(0, room)
        )
        rows, columns = (slice(start, start + self.size) for start in corner)
        return {**data, "image": image[:, rows, columns].copy(), "label": label[rows, columns].copy()}
