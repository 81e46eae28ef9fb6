"""Exporting a network for ONNX Runtime."""

import logging
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

from fedpipeline.imaging.slices import STRIDE
from fedpipeline.storage import atomically


def export_onnx(network: nn.Module, channels: int, path: Path) -> None:
    """Write `network` so that it maps `image`, of any batch size, height and width, to `pred`."""
    example = torch.rand(3, channels, 13 * STRIDE, 11 * STRIDE, generator=torch.Generator())
    sizes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            (example,),
            dynamic_shapes=(sizes,),
            input_names=["image"],
            output_names=["pred"],
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with atomically(path) as draft:
        program.save(draft, external_data=False)
