"""A bundle with its settings: the one source of a model's network, trainer and stored form."""

import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow
from torch import nn

from fedpipeline.bundle_config import BundleConfig
from fedpipeline.networks.export import export_onnx
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.storage import write_text
from fedpipeline.training.hardware import seeded
from fedpipeline.training.weights import FROZEN_COPY, Weights, copy_of, write_tensors

CONFIGS = ("train", "evaluate", "inference")
WEIGHTS_HEADING = "## These weights\n"  # the last section of a model card


class Bundle(BundleConfig):
    """A bundle's configs, and what MONAI builds from them."""

    def workflow(self) -> ConfigWorkflow:
        return ConfigWorkflow(str(self.root / "configs/train.json"), logging_file=False, **self.overrides)

    def network(self, seed: int = 0) -> nn.Module:
        with seeded(seed):
            network: nn.Module = ConfigParser(self.config("inference")).get_parsed_content("network_def")
        return network

    def write(
        self, folder: Path, weights: Weights, *, origin: str, scores: Mapping[str, float], unlearned: Sequence[str] = ()
    ) -> None:
        """Store a complete bundle, whose card and metadata say `origin` of where the weights came from."""
        network = self.network()
        network.load_state_dict(weights)
        self.having(unlearned=list(unlearned)).write_configs(folder, data_source=origin, eval_metrics=dict(scores))
        write_text(folder / "configs/logging.conf", (self.root / "configs/logging.conf").read_text("utf-8"))
        card = (self.root / "docs/README.md").read_text("utf-8").partition(WEIGHTS_HEADING)[0]
        write_text(folder / "docs/README.md", f"{card}{WEIGHTS_HEADING}\n{origin}\n")
        write_tensors(folder / "models/model.pt", copy_of(weights))
        export_onnx(network, Slicing.of(self.config("inference")), folder / "models/model.onnx")

    def write_configs(self, folder: Path, **described: Any) -> None:
        """Store the configs with their overrides, and the metadata with the keys that are `described`."""
        metadata = self._metadata(Slicing.of(self.config("inference")).channel_names) | described
        for name, content in {**{name: self.config(name) for name in CONFIGS}, "metadata": metadata}.items():
            write_text(folder / f"configs/{name}.json", json.dumps(content, indent=2) + "\n")

    def _metadata(self, channels: list[str]) -> dict[str, Any]:
        metadata: dict[str, Any] = json.loads((self.root / "configs/metadata.json").read_bytes())
        classes = ["background", *map(self.task.title, self.task.classes)]
        formats = metadata["network_data_format"]
        for tensor, names in ((formats["inputs"]["image"], channels), (formats["outputs"]["pred"], classes)):
            tensor.update(num_channels=len(names), channel_def=dict(enumerate(names)))
        return metadata | {
            f"{key}_version": version(name)
            for key, name in (("monai", "monai"), ("pytorch", "torch"), ("numpy", "numpy"))
        }


def without_copy(weights: Weights) -> Weights:
    """What a bundle itself trains."""
    return {name: value for name, value in weights.items() if not name.startswith(FROZEN_COPY)}


def complete(name: str, models: Mapping[str, Weights]) -> Weights:
    """All that the network of bundle `name` holds: for the refiner, that includes the present ThreshNet."""
    copy = {FROZEN_COPY + key: value for key, value in models["threshnet"].items()} if name == "refiner" else {}
    return {**models[name], **copy}
