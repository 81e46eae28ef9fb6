"""Exporting a network for ONNX Runtime."""

import warnings
from pathlib import Path

import torch
from torch import nn

from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.storage import atomically


def export_onnx(network: nn.Module, slicing: Slicing, path: Path) -> None:
    """Write `network` so that it maps `image`, of any batch size, height and width, to `pred`.

    This traces, which takes a second where the dynamo exporter takes half a minute. Torch has
    deprecated tracing, which is why setup.cfg caps its version. A trace can bake a size in, so each
    network has a test against torch at other sizes.
    """
    example = torch.zeros(3, slicing.channels, 5 * slicing.stride, 7 * slicing.stride)
    sizes = {name: {0: "slices", 2: "height", 3: "width"} for name in ("image", "pred")}
    with atomically(path) as draft, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (example,),
            str(draft),
            input_names=["image"],
            output_names=["pred"],
            dynamic_axes=sizes,
            opset_version=18,
            dynamo=False,
        )
