"""Fitting and exporting the two small 3-D networks that run before the model."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedpipeline.machine import keep_freed_memory
from fedpipeline.training import Muon
from fedpipeline.training.hardware import autocast

Batch = Callable[[], Sequence[tuple[np.ndarray, np.ndarray]]]
REPORT_EVERY = 250  # steps


def fitted(network: nn.Module, batch: Batch, loss_of: Callable[[Tensor, Tensor], Tensor], steps: int) -> nn.Module:
    """Train on pairs of an input and its target, at a rate that falls to 0."""
    keep_freed_memory()
    network = network.to(memory_format=torch.channels_last_3d)
    optimizer = Muon(network.parameters(), lr=2e-3, kernel_lr=8e-3, weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1 - step / steps))
    recent = 0.0
    for step in range(1, steps + 1):
        inputs, targets = (torch.from_numpy(np.stack(each)).float() for each in zip(*batch(), strict=True))
        optimizer.zero_grad()
        with autocast(inputs.device):
            outputs = network(inputs.to(memory_format=torch.channels_last_3d))
        loss = loss_of(outputs.float(), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
        recent += loss.item() / REPORT_EVERY
        if step % REPORT_EVERY == 0:
            print(f"step {step}: loss {recent:.4f}", flush=True)
            recent = 0.0
    return network


def export(network: nn.Module, output: str, path: Path) -> None:
    """Write an ONNX file that takes an `image` of any size."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (torch.zeros(1, 1, 32, 32, 32),),
            str(path),
            input_names=["image"],
            output_names=[output],
            dynamic_axes={"image": {2: "x", 3: "y", 4: "z"}},
            dynamo=False,
        )
