"""A bundle with its settings: the one source of a model's network, trainer and stored form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from monai.bundle import ConfigParser, ConfigWorkflow
from torch import nn

from fedpipeline.machine import shipped_bundle
from fedpipeline.networks.export import export_onnx
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.storage import write_text
from fedpipeline.tasks import Task, title
from fedpipeline.training.hardware import seeded
from fedpipeline.training.weights import FROZEN_COPY, Weights, copy_of, write_tensors

CONFIGS = ("train", "evaluate", "inference")
WEIGHTS_HEADING = "## These weights\n"  # the last section of a model card


@dataclass(frozen=True)
class Bundle:
    """`overrides` replace top-level keys of the configs under `root`."""

    root: Path
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def shipped(cls, name: str, preset: str) -> Self:
        root = shipped_bundle(name)
        return cls(root, {} if preset == "compact" else json.loads((root / f"configs/{preset}.json").read_bytes()))

    def having(self, **overrides: Any) -> Self:
        return replace(self, overrides={**self.overrides, **overrides})

    def widened(self, widths: Sequence[int] | None) -> Self:
        return self.having(sizes=self.config("train")["sizes"] | {"widths": list(widths)}) if widths else self

    def config(self, name: str) -> dict[str, Any]:
        stored = json.loads((self.root / f"configs/{name}.json").read_bytes())
        return {key: self.overrides.get(key, value) for key, value in stored.items()}

    @property
    def task(self) -> Task:
        return Task.of(self.config("train"))

    def workflow(self) -> ConfigWorkflow:
        return ConfigWorkflow(str(self.root / "configs/train.json"), logging_file=False, **self.overrides)

    def network(self, seed: int = 0) -> nn.Module:
        with seeded(seed):
            network: nn.Module = ConfigParser(self.config("inference")).get_parsed_content("network_def")
        return network

    def write(self, folder: Path, weights: Weights, *, origin: str, scores: Mapping[str, float]) -> None:
        """Store a complete bundle, whose card and metadata say `origin` of where the weights came from."""
        network = self.network()
        network.load_state_dict(weights)
        slicing = Slicing.of(self.config("inference"))
        for name in CONFIGS:
            write_text(folder / f"configs/{name}.json", json.dumps(self.config(name), indent=2) + "\n")
        metadata = self._metadata(slicing.channel_names) | {"data_source": origin, "eval_metrics": dict(scores)}
        write_text(folder / "configs/metadata.json", json.dumps(metadata, indent=2) + "\n")
        write_text(folder / "configs/logging.conf", (self.root / "configs/logging.conf").read_text("utf-8"))
        card = (self.root / "docs/README.md").read_text("utf-8").partition(WEIGHTS_HEADING)[0]
        write_text(folder / "docs/README.md", f"{card}{WEIGHTS_HEADING}\n{origin}\n")
        write_tensors(folder / "models/model.pt", copy_of(weights))
        export_onnx(network, slicing, folder / "models/model.onnx")

    def _metadata(self, channels: list[str]) -> dict[str, Any]:
        metadata: dict[str, Any] = json.loads((self.root / "configs/metadata.json").read_bytes())
        classes = ["background", *map(title, self.task.classes)]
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
