"""Secure aggregation with NVFLARE's CKKS keys: sites encrypt their weights, and the server averages them unread.

An encrypted model is a set of byte tensors, so it travels and is stored like any other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tenseal
import torch
from nvflare.app_opt.he.homomorphic_encrypt import deserialize_nested_dict, serialize_nested_dict
from nvflare.lighter.impl.he import HEBuilder

from fedpipeline.errors import InputError
from fedpipeline.federation.messages import Models, Reply, Request
from fedpipeline.federation.strategies.averaging import FedAvg, State, weighted_mean

SLOTS = 4096  # values in one ciphertext
PART = "sealed."  # starts the name of each ciphertext, in checkpoints too
LARGEST = 2.0**18  # a larger value would wrap around in the mean


def new_keys() -> dict[str, bytes]:
    builder = HEBuilder()
    builder.initialize(None, None)
    return {role: builder.get_serialized_context(is_client=role == "client") for role in ("client", "server")}


def read_keys(path: Path) -> Any:
    try:
        return tenseal.context_from(path.read_bytes())
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} holds no keys for secure aggregation. Get a new kit.") from error


@dataclass(frozen=True)
class Cipher:
    """A site's side. `like` gives each model's names, shapes and types."""

    keys: Any
    like: Models

    def encrypt(self, models: Models) -> Models:
        encrypted = {}
        for name, like in self.like.items():
            values = _checked(torch.cat([models[name][key].flatten().double() for key in like]), "this site's update")
            parts = {
                f"{PART}{n}": tenseal.ckks_vector(self.keys, v.tolist()) for n, v in enumerate(values.split(SLOTS))
            }
            encrypted[name] = _as_tensors(parts)
        return encrypted

    def decrypt(self, models: Models) -> Models:
        """The first weights of a run are no secret, and come plain."""
        return {
            name: self._decrypt(each, self.like[name]) if _is_encrypted(each) else each for name, each in models.items()
        }

    def _decrypt(self, encrypted: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
        parts = _as_vectors(encrypted, self.keys)
        values = torch.cat([torch.tensor(parts[f"{PART}{n}"].decrypt()) for n in range(len(parts))])
        pieces = _checked(values, "the server's average").split([tensor.numel() for tensor in like.values()])
        return {
            key: (piece if tensor.is_floating_point() else piece.round()).to(tensor.dtype).view(tensor.shape).clone()
            for (key, tensor), piece in zip(like.items(), pieces, strict=True)
        }


@dataclass(frozen=True, kw_only=True)
class EncryptedAverage(FedAvg):
    """The server's side. It can check an update's size and form; the values are checked at the sites."""

    keys: Any
    like: Models

    def weights_problem(self, request: Request, reply: Reply) -> str | None:
        if reply.models.keys() != self.like.keys():
            return "its weights have the wrong names or shapes"
        for name, like in self.like.items():
            whole, rest = divmod(sum(tensor.numel() for tensor in like.values()), SLOTS)
            due = {f"{PART}{n}": size for n, size in enumerate([SLOTS] * whole + ([rest] if rest else []))}
            try:
                if {key: part.size() for key, part in _as_vectors(reply.models[name], self.keys).items()} != due:
                    return "its weights have the wrong names or shapes"
            except ValueError, RuntimeError, TypeError:
                return "its weights are not encrypted"
        return None

    def aggregate(self, state: State, updates: Mapping[str, Reply]) -> State:
        models = {}
        for name in self.like:
            counts = [reply.samples[name] if self.weighted else 1 for reply in updates.values()]
            parts = [_as_vectors(reply.models[name], self.keys) for reply in updates.values()]
            models[name] = _as_tensors(weighted_mean(parts, counts))
        return replace(state, models=models, pending=None)


def _is_encrypted(weights: Mapping[str, Any]) -> bool:
    return f"{PART}0" in weights


def _checked(values: torch.Tensor, whose: str) -> torch.Tensor:
    if not (values.abs() < LARGEST).all():
        raise InputError(f"The weights in {whose} are not finite, or too large.")
    return values


def _as_tensors(parts: dict[str, Any]) -> dict[str, Any]:
    return {
        key: torch.frombuffer(bytearray(each), dtype=torch.uint8) for key, each in serialize_nested_dict(parts).items()
    }


def _as_vectors(encrypted: Mapping[str, Any], keys: Any) -> dict[str, Any]:
    return dict(deserialize_nested_dict({key: each.numpy().tobytes() for key, each in encrypted.items()}, keys))
