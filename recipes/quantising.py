"""The shipped refiner in 8-bit integers, which `segment` runs more than twice as fast."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnxruntime import quantization

from fedpipeline.inference.model import Model
from fedpipeline.io.volume import read_volume
from fedpipeline.preprocessing.conform import conform

SCANS, SLICES = 40, 3  # that give the range of each layer's values
# ThreshNet, the pooling and the heads stay in floating point. So does the first layer, which sees the scan's contrast.
QUANTISED = ("/shared.1", "/shared.2", "/repeated", "/up")
PERCENTILE = 99.999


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


def quantise(run: Path, scans: Sequence[Path], out: Path) -> None:
    """Weights get 7 bits, since a CPU without VNNI would overflow with 8, and so give other masks."""
    with TemporaryDirectory() as scratch:
        prepared = Path(scratch, "model.onnx")
        quantization.quant_pre_process(run / "bundles/refiner/models/model.onnx", prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            out,
            Slabs(Model(run), scans),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=[node.name for node in onnx.load(prepared).graph.node if node.name.startswith(QUANTISED)],
            calibrate_method=quantization.CalibrationMethod.Percentile,
            extra_options={"CalibPercentile": PERCENTILE},
        )
