"""Strategies: what to ask of each site, and what to make of the replies. They do no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fedpipeline.federation.messages import Action, Models, Reply, Request

MAX_SAMPLES = 10**8


@dataclass(frozen=True, kw_only=True)
class State:
    """The server's whole state. `pending` asks for one more exchange before the round ends."""

    models: Models
    round: int = 0
    widths: dict[str, list[int]] = field(default_factory=dict)
    memory: dict[str, Any] = field(default_factory=dict)
    pending: Action | None = None


class Strategy:
    """By default every site gets the global models, and an update must be plain tensors of their shapes."""

    def request(self, state: State, site: str) -> Request:
        return Request(action=state.pending or "train", round=state.round, models=state.models, widths=state.widths)

    def objection(self, request: Request, reply: Reply) -> str | None:
        """Why this update must be left out, or None."""
        if _shapes(reply.models) != _shapes(request.models):
            return "its weights have the wrong names or shapes"
        if not all(value.isfinite().all() for weights in reply.models.values() for value in weights.values()):
            return "its weights are not finite"
        if not all(0 < reply.samples.get(name, 0) <= MAX_SAMPLES for name in request.models):
            return "its sample count is absurd"
        return None

    def aggregate(self, state: State, updates: Mapping[str, Reply]) -> State:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class FedAvg(Strategy):
    """Each model's mean over sites, `weighted` by that model's own sample counts or not. With `proximal`, FedProx."""

    weighted: bool = True
    proximal: float = 0.0

    def request(self, state: State, site: str) -> Request:
        return replace(super().request(state, site), proximal=self.proximal)

    def aggregate(self, state: State, updates: Mapping[str, Reply]) -> State:
        replies = [updates[site] for site in sorted(updates)]  # sums must not depend on who answered first
        models = {
            name: weighted_mean(
                [reply.models[name] for reply in replies],
                [reply.samples[name] if self.weighted else 1 for reply in replies],
            )
            for name in state.models
        }
        return replace(state, models=models, pending=None)


class Alone(Strategy):
    """No sharing: each site gets its own last weights back."""

    def request(self, state: State, site: str) -> Request:
        return replace(super().request(state, site), models=state.memory.get(site, state.models))

    def aggregate(self, state: State, updates: Mapping[str, Reply]) -> State:
        return replace(state, memory=state.memory | {site: reply.models for site, reply in updates.items()})


def weighted_mean(weights: Sequence[Mapping[str, Any]], counts: Sequence[int]) -> dict[str, Any]:
    """It only adds and scales, so it works on ciphertext too. Batch norm's counters stay whole numbers."""
    mean = {}
    for name, first in weights[0].items():
        terms = [each[name] * (count / sum(counts)) for each, count in zip(weights, counts, strict=True)]
        mean[name] = sum(terms[1:], terms[0])
        if isinstance(first, Tensor) and not first.is_floating_point():
            mean[name] = mean[name].round().to(first.dtype)
    return mean


def _shapes(models: Models) -> dict[tuple[str, str], Any]:
    return {(bundle, name): (v.shape, v.dtype) for bundle, weights in models.items() for name, v in weights.items()}
