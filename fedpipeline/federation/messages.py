"""All that passes between the server and a site, and the interface that carries it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Action = Literal["train", "calibrate", "evaluate"]
Models = dict[str, dict[str, Any]]  # bundle, or "discriminators" → name → tensor, or a ciphertext of one
Scores = dict[str, dict[str, float]]  # bundle → metric → value


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a site is to do with `models`: train them, recompute their batch-norm statistics, or validate them.

    `widths` gives the bundles whose layers have grown, and `frozen` the modules to hold still.
    `proximal` is the weight of FedProx's term. A `final` validation also finds out whether every class was learned.
    """

    action: Action
    round: int
    models: Models
    widths: Mapping[str, Sequence[int]] = field(default_factory=dict)
    frozen: Mapping[str, Sequence[str]] = field(default_factory=dict)
    proximal: float = 0.0
    fresh_optimizers: bool = False
    final: bool = False


@dataclass(frozen=True, kw_only=True)
class Reply:
    """Weights, counts and summary scores. Nothing else leaves a site."""

    models: Models = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)
    seconds: float = 0.0


class Transport(Protocol):
    def exchange(self, requests: Mapping[str, Request], *, deadline: float | None) -> dict[str, Reply | str]:
        """Send each site its request. Return its reply or, after a failure or `deadline` seconds, why there is none."""


def size_in_bytes(models: Models) -> int:
    return sum(value.nbytes for weights in models.values() for value in weights.values())
