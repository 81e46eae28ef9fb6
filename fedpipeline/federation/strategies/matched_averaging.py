"""Strategies that match channels before they average."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedpipeline.federation.messages import Reply, Request
from fedpipeline.federation.strategies.alignment import Alignment, Weights, merge, select
from fedpipeline.federation.strategies.averaging import FedAvg, State
from fedpipeline.federation.strategies.channel_assignment import match, match_layer
from fedpipeline.networks.layers import Layer


@dataclass(frozen=True, kw_only=True)
class MatchedAverage(FedAvg):
    """FANTOM's Algorithm 1: match all layers of `bundle` in round 0, and take the mean from then on.

    `groups` are the network's groups of channels, in the order of its `widths`. With `separate_starts`, sites
    start from models of their own, so matching moves most channels away from their optimiser's moments.
    """

    bundle: str
    layers: Sequence[Layer]
    groups: Sequence[str]
    grow: bool
    separate_starts: bool = False

    @property
    def matching_rounds(self) -> int:
        return 1

    def request(self, state: State, site: str) -> Request:
        return replace(
            super().request(state, site), fresh_optimizers=self.separate_starts and state.round == self.matching_rounds
        )

    def aggregate(self, state: State, updates: Mapping[str, Reply]) -> State:
        mean = super().aggregate(state, updates)
        if state.round >= self.matching_rounds or state.pending:
            return mean
        models = [updates[site].models[self.bundle] for site in sorted(updates)]
        alignment = match(self.layers, models, grow=self.grow)
        return self._adopt(mean, merge(self.layers, dict(enumerate(models)), alignment), alignment, calibrate=True)

    def _adopt(self, state: State, weights: Weights, alignment: Alignment, *, calibrate: bool) -> State:
        """All sites take on the global widths. Averaged layers respond anew, so batch norm must measure again."""
        return replace(
            state,
            models=state.models | {self.bundle: dict(weights)},
            widths={self.bundle: [alignment.widths[group] for group in self.groups]} if self.grow else state.widths,
            pending="calibrate" if calibrate and any(name.endswith("running_mean") for name in weights) else None,
        )


@dataclass(frozen=True, kw_only=True)
class FedMA(MatchedAverage):
    """Layer by layer: round n matches and averages layer n. Each site takes back its own channels of it,
    freezes them and retrains the rest. After the last layer, all adopt the global model and take the mean.
    """

    @property
    def matching_rounds(self) -> int:
        return len(self.layers)

    def request(self, state: State, site: str) -> Request:
        request = super().request(state, site)
        if not state.memory:
            return request
        frozen = {self.bundle: [layer.name for layer in self.layers[: state.round]]}
        return replace(
            request, models=state.models | {self.bundle: self._own(state, site)["weights"]}, widths={}, frozen=frozen
        )

    def aggregate(self, state: State, updates: Mapping[str, Reply]) -> State:
        if state.round >= self.matching_rounds or state.pending:
            return FedAvg.aggregate(self, state, updates)
        sites = sorted({*updates, *state.memory.get("sites", ())})
        models = [updates[s].models[self.bundle] if s in updates else self._own(state, s)["weights"] for s in sites]
        alignment = Alignment.identity(self.layers, models[0], len(sites))
        if state.memory:
            alignment = Alignment(dict(state.memory["widths"]), [dict(self._own(state, s)["places"]) for s in sites])
        layer, done = self.layers[state.round], state.round + 1
        match_layer(self.layers, layer, models, alignment, grow=self.grow)
        merged = state.models[self.bundle] | merge(self.layers[state.round :], dict(enumerate(models)), alignment)
        own = {
            site: {"weights": models[n] | select([layer], merged, alignment, n), "places": alignment.places[n]}
            for n, site in enumerate(sites)
        }
        last = done == len(self.layers)
        state = replace(
            FedAvg.aggregate(self, state, updates), memory={} if last else {"sites": own, "widths": alignment.widths}
        )
        return self._adopt(state, merged, alignment, calibrate=last)

    def _own(self, state: State, site: str) -> dict[str, Any]:
        """A site that missed round 0 goes on from another's copy."""
        sites: dict[str, dict[str, Any]] = state.memory["sites"]
        return sites.get(site) or sites[min(sites)]
