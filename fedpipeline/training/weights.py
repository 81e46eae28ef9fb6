"""Reading and writing tensors. Nothing in a file is ever run."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn

from fedpipeline.errors import InputError
from fedpipeline.networks import Refiner
from fedpipeline.storage import atomically

Weights = dict[str, Tensor]
FROZEN_COPY = "threshnet."  # prefix of ThreshNet's keys inside the refiner


def read_tensors(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Train the bundle first, or check its `bundle_root`.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError) as error:
        raise InputError(f"{path} is cut off, or holds more than tensors. Copy or save it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold named tensors. Save a state dict.")
    return content


def write_tensors(path: Path, content: Mapping[str, Any]) -> None:
    # Given a path, torch would store the draft's random name, and hide that a disk is full.
    with atomically(path) as draft, draft.open("wb") as file:
        torch.save(content, file)


def copy_of(weights: Mapping[str, Tensor]) -> Weights:
    return {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in weights.items()
    }


def load_weights(network: nn.Module, path: str | Path) -> nn.Module:
    """Load a checkpoint that fits `network` exactly."""
    return _fill(network, read_tensors(Path(path)), path)


class StrictCheckpointLoader:
    """A handler that loads weights when its engine starts. `MonaiAlgo` disables it by its name, as it does MONAI's."""

    def __init__(self, network: nn.Module, path: str | Path) -> None:
        self.network, self.path = network, path

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, lambda: load_weights(self.network, self.path))


def load_threshnet(refiner: Refiner, path: str | Path | None) -> Refiner:
    """Set the frozen copy from a checkpoint of either bundle. None leaves that to a federation."""
    if path is not None:
        weights = read_tensors(Path(path))
        carried = {name.removeprefix(FROZEN_COPY): v for name, v in weights.items() if name.startswith(FROZEN_COPY)}
        _fill(refiner.threshnet, carried or weights, path, "Give one of the same preset as `threshnet_weights`.")
    return refiner


def _fill(
    network: nn.Module, weights: Weights, path: str | Path, fix: str = "Use weights of this bundle and preset."
) -> nn.Module:
    expected = {name: value.shape for name, value in network.state_dict().items()}
    found = {name: getattr(value, "shape", None) for name, value in weights.items()}
    if mismatches := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        raise InputError(
            f"{path} does not fit this {type(network).__name__}: "
            f"{len(mismatches)} tensors differ, as {mismatches[0]}. {fix}"
        )
    network.load_state_dict(weights)
    return network
