"""Print as JSON this machine's peak FLOP/s, and the FLOP of a federation and of segmenting a scan.

python -m benchmarks.flops RUN SCAN
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fedpipeline.inference.model import Model
from fedpipeline.io.volume import read_volume
from fedpipeline.machine import cores
from fedpipeline.preprocessing.conform import conform
from fedpipeline.runs.federation_spec import FederationSpec
from fedpipeline.runs.recipe import Recipe
from fedpipeline.training import PlaneInferer
from fedpipeline.training.bundle import Bundle


def training_flop(run: Path) -> float:
    """The convolutions and matrix products of one epoch of each bundle, times the run's epochs and sites."""
    spec, total = FederationSpec.read(run / "federation.yaml", {}, {}), 0.0
    cohort = next(iter(spec.cohorts.values()))
    for bundle in Recipe(spec.settings).bundles.values():
        workflow = bundle.having(cohort=cohort, threshnet_weights=None).workflow()
        workflow.initialize()
        trainer = workflow.trainer
        with FlopCounterMode(display=False) as counter:
            for batch in trainer.data_loader:
                trainer.loss(batch).backward()
        total += counter.get_total_flops() * trainer.epochs * len(spec.settings.sites)
    return total


def peak_flops() -> float:
    """The best rate of a large float32 matrix product, on all cores."""
    matrix, seconds = np.ones((2000, 2000), np.float32), []
    for _ in range(10):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return 2 * len(matrix) ** 3 / min(seconds)


def inference(run: Path, scan: Path) -> dict[str, float]:
    """The network's FLOP on a scan, and its best time on ONNX Runtime."""
    model, seconds = Model(run), []
    image, _ = conform([read_volume(scan)], model.task)
    for _ in range(3):
        started = time.perf_counter()
        with ThreadPoolExecutor(cores()) as pool:
            model.probabilities(image, pool)
        seconds.append(time.perf_counter() - started)
    with FlopCounterMode(display=False) as counter:
        PlaneInferer(model.slicing)(torch.from_numpy(image)[None], Bundle(run / "bundles/refiner").network().eval())
    return {"scan": counter.get_total_flops(), "network_seconds": min(seconds)}


if __name__ == "__main__":
    run, scan = map(Path, sys.argv[1:])
    counts = inference(run, scan) | {"peak": peak_flops(), "training": training_flop(run)}
    print(json.dumps(counts))
