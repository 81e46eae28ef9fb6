"""The shipped refiner in 8-bit integers, which `segment` runs more than twice as fast."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from onnxruntime import quantization

from fedpipeline.inference.model import Model
from fedpipeline.io.volume import read_volume
from fedpipeline.networks.export import export_onnx
from fedpipeline.preprocessing.conform import conform
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.weights import copy_of, load_weights, write_tensors

SCANS, SLICES = 40, 3  # that give the range of each layer's values
# ThreshNet, the pooling and the heads stay in floating point.
QUANTISED = ("/shared", "/repeated", "/up")
PERCENTILE = 99.999
STEPS = 64


class Slabs(quantization.CalibrationDataReader):
    """Slabs of one size, from scans of all kinds."""

    def __init__(self, model: Model, scans: Sequence[Path]) -> None:
        random, slabs = np.random.default_rng(0), []
        for index in random.permutation(len(scans))[:SCANS].tolist():
            image = conform([read_volume(scans[index])], model.task)[0]
            for place in random.uniform(0.1, 0.9, SLICES):
                window = slice(0, 144), slice(0, 136)
                slabs.append(model.slicing.slab(image, "coronal", int(place * image.shape[2]), window))
        self.inputs = iter({"image": slab[None]} for slab in slabs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.inputs, None)


def in_seven_bits(kernels: np.ndarray) -> np.ndarray:
    """Round each output's weights to 64 steps either way. A kernel's inputs are much alike, so its sum is kept too."""
    step = np.abs(kernels).max((1, 2, 3)).astype(float)[:, None, None] / STEPS
    exact = kernels.reshape(*kernels.shape[:2], -1) / step
    sums = np.diff(exact.sum(2).cumsum(1).round(), axis=1, prepend=0)  # each hands its error on to the next
    ranks = np.argsort(np.argsort(-(exact % 1), axis=2), axis=2)  # those nearest to the next step go up
    rounded = np.floor(exact) + (ranks < (sums - np.floor(exact).sum(2))[..., None])
    return np.asarray(rounded.clip(-STEPS, STEPS) * step, np.float32).reshape(kernels.shape)


def quantise(run: Path, scans: Sequence[Path], models: Path) -> None:
    """Write the run's refiner to `models`. Both files get the same rounded weights, so that their masks agree.

    Weights get 7 bits, since a CPU without VNNI would overflow with 8, and so give other masks.
    """
    bundle, model = Bundle(run / "bundles/refiner"), Model(run)
    network = load_weights(bundle.network(), bundle.root / "models/model.pt")
    for name, kernels in network.named_parameters():
        if kernels.ndim == 4 and f"/{name}".startswith(QUANTISED):
            kernels.detach().copy_(torch.from_numpy(in_seven_bits(kernels.detach().numpy())))
    write_tensors(models / "model.pt", copy_of(network.state_dict()))
    with TemporaryDirectory() as scratch:
        export_onnx(network, model.slicing, prepared := Path(scratch, "model.onnx"))
        quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            models / "model.onnx",
            Slabs(model, scans),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=[node.name for node in onnx.load(prepared).graph.node if node.name.startswith(QUANTISED)],
            calibrate_method=quantization.CalibrationMethod.Percentile,
            extra_options={"CalibPercentile": PERCENTILE},
        )
