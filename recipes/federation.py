"""The federation that trains the shipped model. It is the package's own, with batches that are sized for a GPU."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedpipeline.cli.display import progress_display
from fedpipeline.machine import cores
from fedpipeline.runs.course import run_course
from fedpipeline.runs.federation_spec import FederationSpec
from fedpipeline.runs.quiet import quiet_libraries
from fedpipeline.runs.run_folder import RunFolder, folder_for
from fedpipeline.runs.runner import prepare
from fedpipeline.training.hardware import best_device
from fedpipeline.training.loading import SliceLoader
from recipes.workers import in_workers

PATCH, BATCH = 128, 64
THRESHNET_STEPS = 6
CORES_OF_A_SITE = 0.3  # as a share of all


class WorkerLoader(SliceLoader):
    """Cuts each batch in a worker process, from a seed of its own and from all subjects."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        with ThreadPoolExecutor(cores()) as pool:  # all that a subject stores must be there before the fork
            self.held = list(pool.map(lambda each: (each.image, each.label, each.class_voxels), self.subjects))
        self.seeds = [0]
        self.batches = in_workers(self._batch, self.seeds, share=CORES_OF_A_SITE, kept=True)
        list(self.batches)  # it forks now, while no site trains

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        self.seeds[:] = self.random.integers(2**31, size=self.steps).tolist()
        for batch in self.batches:
            moved = {key: values.to(best_device(), non_blocking=True) for key, values in batch.items()}
            yield moved | {"image": moved["image"].float()}

    def _batch(self, seed: int) -> dict[str, Tensor]:
        self.seed(seed)
        batch = self.batch_from(self.subjects)
        return batch | {"image": batch["image"].half()}  # half as much to hand over


def federate(file: Path, out: Path, steps: int) -> None:
    """Run or resume the federation in `file`, with `steps` steps of the refiner in each round."""
    torch.backends.cudnn.benchmark = True
    spec = FederationSpec.read(file, {}, {})
    folder, _ = folder_for(RunFolder, out, spec.settings.task, lambda _: spec.settings, False)
    loader = {"train#dataloader#_target_": f"{__name__}.{WorkerLoader.__name__}"}
    with progress_display() as progress:
        sites, _in_use = prepare(spec, folder, cores(), progress)
        sites.bundles = {
            "threshnet": sites.bundles["threshnet"].having(steps=min(THRESHNET_STEPS, steps)),
            "refiner": sites.bundles["refiner"].having(steps=steps, patch=PATCH, batch_size=BATCH, **loader),
        }
        with folder.claimed(sites.record.settings, overwrite=False), quiet_libraries():
            for site in sites.transport.sites.values():
                site.initialize()
            run_course(sites.record, sites)
