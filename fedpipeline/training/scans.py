"""Whole scans in a bundle: thin MONAI transforms and an inferer around `fedpipeline.imaging`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from monai.transforms import Transform
from torch import Tensor, nn

from fedpipeline.imaging.cases import case_name
from fedpipeline.imaging.cohort import load_record
from fedpipeline.imaging.conform import conform, restore
from fedpipeline.imaging.slices import Slicing
from fedpipeline.imaging.volume import read_volume, write_volume
from fedpipeline.tissues import mask_values

Item = dict[str, Any]


class Conformd(Transform):
    """Read the file at `image` and conform it to (1, X, Y, Z), keeping the `scan` and its `geometry`."""

    def __call__(self, data: Item) -> Item:
        scan = read_volume(Path(data["image"]))
        image, geometry = conform(scan)
        return {**data, "image": torch.from_numpy(image)[None], "scan": scan, "geometry": geometry}


class LoadSubjectd(Transform):
    """As `Conformd`, for a labelled record. It adds the `subject`."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    def __call__(self, data: Item) -> Item:
        subject = load_record(data, self.classes)
        return {
            **data,
            "image": torch.from_numpy(subject.image)[None],
            "subject": subject,
            "geometry": subject.geometry,
        }


class PlaneInferer(Inferer):
    """Slice conformed volumes (N, 1, X, Y, Z) along each plane, and average the network's probabilities."""

    def __init__(self, slicing: Slicing) -> None:
        self.slicing = slicing

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: nn.Module, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        device = next(network.parameters()).device

        def run(slabs: np.ndarray) -> np.ndarray:
            return np.asarray(network(torch.from_numpy(slabs).to(device)).cpu())

        batch = 4 if device.type == "cpu" else 32
        return torch.from_numpy(np.stack([self.slicing.predict(x[0], run, batch=batch) for x in inputs.cpu().numpy()]))


class Restored(Transform):
    """Turn the probabilities at `pred` into a mask on the scan's own grid."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.values = mask_values(classes)

    def __call__(self, data: Item) -> Item:
        return {**data, "pred": restore(np.asarray(data["pred"]), data["geometry"], self.values)}


class SaveMaskd(Transform):
    """Write `pred` as `<case>_dseg.nii.gz`."""

    def __init__(self, output_dir: str | Path) -> None:
        self.output_dir = Path(output_dir)

    def __call__(self, data: Item) -> Item:
        path = self.output_dir / f"{data.get('name') or case_name(data['scan'].path)}_dseg.nii.gz"
        write_volume(replace(data["scan"], voxels=data["pred"], path=path))
        return data
