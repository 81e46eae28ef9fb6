"""What every strategy has in common, and the strategies that average weights as they are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fedpipeline.federation.messages import Action, Models, Reply, Request

MAX_SAMPLES = 10**7  # slices: some 50,000 subjects
MAX_WEIGHT = 1e9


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
        if why := self.weights_problem(request, reply):
            return why
        if not all(0 < reply.samples.get(name, 0) <= MAX_SAMPLES for name in request.models):
            return "its sample count is absurd"
        return None

    def weights_problem(self, request: Request, reply: Reply) -> str | None:
        """What is wrong with the update's weights, or None."""
        if _shapes(reply.models) != _shapes(request.models):
            return "its weights have the wrong names or shapes"
        for name, value in (item for weights in reply.models.values() for item in weights.items()):
            low, high = (each.item() for each in value.aminmax())
            if not math.isfinite(high - low):
                return "its weights are not finite"
            if max(-low, high) > MAX_WEIGHT or (low < 0 and name.endswith("running_var")):
                return "its weights are absurd"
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


@dataclass(frozen=True, kw_only=True)
class TrimmedMean(Strategy):
    """For each weight, the mean over sites without the lowest and the highest share `trim`, and at least one of each.

    With a half it is the median.
    """

    trim: float

    def aggregate(self, state: State, updates: Mapping[str, Reply]) -> State:
        cut = min(max(int(self.trim * len(updates)), 1), (len(updates) - 1) // 2)

        def middle(name: str, key: str) -> Tensor:
            ordered = torch.stack([reply.models[name][key] for reply in updates.values()]).sort(0).values
            return ordered[cut : len(updates) - cut].double().mean(0).to(ordered.dtype)

        models = {name: {key: middle(name, key) for key in weights} for name, weights in state.models.items()}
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


def halfway(first: Models, second: Models) -> Models:
    return {name: weighted_mean([first[name], second[name]], [1, 1]) for name in first}


def _shapes(models: Models) -> dict[tuple[str, str], Any]:
    return {(bundle, name): (v.shape, v.dtype) for bundle, weights in models.items() for name, v in weights.items()}
