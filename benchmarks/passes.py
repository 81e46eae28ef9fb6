"""Run a federation, and print as JSON its Dice and how much of its work was forward and backward passes.

python -m benchmarks.passes FILE --out RUN [--rounds N] [--seed N] [--threads N]

A pass is timed on the thread that calls it, so give no more threads than there are sites.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from statistics import mean
from typing import Any

import torch

import fedpipeline
from fedpipeline.training.trainers.base import SliceTrainer


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any) -> Any:
        started = time.thread_time()
        result = function(*arguments)
        seconds.append(time.thread_time() - started)
        return result

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    for name in ("rounds", "seed", "threads"):
        parser.add_argument(f"--{name}", type=int)
    given, passes = parser.parse_args(), list[float]()
    SliceTrainer._loss_of = timed(SliceTrainer._loss_of, passes)  # type: ignore[method-assign]
    torch.Tensor.backward = timed(torch.Tensor.backward, passes)  # type: ignore[method-assign]
    run = fedpipeline.run_federation(**vars(given), overwrite=True)
    scores = [site["federated"]["refiner"] for site in run.metrics["sites"].values()]
    dice = [mean(each[f"dice_{name}"] for each in scores) for name in run.metrics["classes"]]
    print(json.dumps({"dice": dice, "pass_seconds": sum(passes)}))


if __name__ == "__main__":
    main()
