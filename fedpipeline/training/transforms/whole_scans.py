"""Whole scans in a bundle: thin MONAI transforms and an inferer around `fedpipeline.preprocessing`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from monai.transforms import Transform
from torch import Tensor, nn

from fedpipeline.datasets.cases import case_name
from fedpipeline.datasets.cohort import load_record, scans_of
from fedpipeline.datasets.served_scans import served_sequence
from fedpipeline.errors import InputError
from fedpipeline.inference.destination import Destination
from fedpipeline.inference.outputs import Prediction
from fedpipeline.io.volume import read_volume
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import conform, restore
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.tasks import Task
from fedpipeline.training.hardware import place

Item = dict[str, Any]


class TaskTransform(Transform):
    def __init__(self, task: Task) -> None:
        self.task = task


class Conformd(TaskTransform):
    """Read the files at `image` and conform them to (channel, X, Y, Z), keeping the first `scan` and its `geometry`."""

    def __call__(self, data: Item) -> Item:
        sources = scans_of(data, self.task)
        scans = [read_volume(source) for source in sources]
        image, geometry = conform(scans, self.task)
        return {
            **data,
            "image": torch.from_numpy(image),
            "scan": scans[0],
            "sources": sources,
            "geometry": geometry,
        }


class LoadSubjectd(TaskTransform):
    """As `Conformd`, for a labelled record. It adds the `subject`."""

    def __call__(self, data: Item) -> Item:
        subject = load_record(data, self.task)
        return {**data, "image": torch.from_numpy(subject.image), "subject": subject, "geometry": subject.geometry}


class PlaneInferer(Inferer):
    """Slice conformed volumes (N, channel, X, Y, Z) along each plane, and average the network's probabilities."""

    def __init__(self, slicing: Slicing) -> None:
        self.slicing = slicing

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: nn.Module, *args: Any, **kwargs: Any) -> list[ClassMaps]:  # type: ignore[override]
        device = next(network.parameters()).device
        place(network, device)  # MONAI Label builds the network without `place`

        def run(slabs: np.ndarray) -> np.ndarray:
            return np.asarray(network(torch.from_numpy(slabs).to(device)).cpu())

        batch = 4 if device.type == "cpu" else 32
        return [self.slicing.predict(image, run, batch=batch) for image in inputs.cpu().numpy()]


class Restored(TaskTransform):
    """Turn the probabilities at `pred` into a mask on the scan's own grid, and keep them as `probabilities`."""

    def __call__(self, data: Item) -> Item:
        probabilities = data["pred"]
        mask = restore(probabilities, data["geometry"], self.task.mask_values)
        return {**data, "pred": mask, "probabilities": probabilities}


class SaveMaskd(TaskTransform):
    """Write `pred` as `<case>_dseg.nii.gz`, as `segment` does. A mask that fails its check is written, then raised.

    MONAI Label writes the mask itself, so under it this only hands over what its writer needs.
    """

    def __init__(self, task: Task, output_dir: str | Path) -> None:
        super().__init__(task)
        self.output_dir = Path(output_dir)

    def __call__(self, data: Item) -> Item:
        scan, image = data["scan"], np.asarray(data["image"])
        sequence = served_sequence(data["sources"][0], self.task)
        prediction = Prediction(self.task, scan, sequence, image, data["geometry"], data["probabilities"], data["pred"])
        if "image_path" in data:
            return data | _for_monai_label(prediction)
        case = data.get("name") or case_name(scan.path)
        outcome = Destination(self.output_dir, self.task).store(case, data["sources"], sequence, lambda: prediction)
        if outcome.problem:
            raise InputError(
                f"{outcome.mask} failed its quality check: {outcome.problem}" if outcome.mask else outcome.problem
            )
        return data


def _for_monai_label(prediction: Prediction) -> Item:
    """It names values by their output channel, and passes `result` on to the client."""
    return {
        "pred": np.searchsorted(prediction.task.mask_values, prediction.mask).astype(np.uint8)[None],
        "image_meta_dict": {"original_affine": prediction.scan.affine_mm},
        "result": {"volumes": prediction.volumes, "quality": prediction.problem or "ok"},
    }
