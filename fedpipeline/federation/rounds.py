"""The round loop. It knows sites only through a transport, and weights only through a strategy."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedpipeline.errors import RunError
from fedpipeline.federation.messages import Reply, Request, Scores, Transport, size_in_bytes
from fedpipeline.federation.strategies.averaging import State, Strategy

RoundRecord = dict[str, Any]
LEAST_FALL = 0.001  # a relative fall of the loss below this counts as none


@dataclass(frozen=True, kw_only=True)
class Rounds:
    """Up to `rounds` rounds, or until the training loss has not fallen for `patience` of them.

    A round closes when all sites have answered, or after `deadline` seconds if `quorum` of them have.
    Sites validate every `validate_every` rounds.
    """

    transport: Transport
    strategy: Strategy
    sites: Sequence[str]
    rounds: int
    patience: int | None = None
    deadline: float | None = None
    quorum: int | None = None
    validate_every: int | None = None

    def run(self, state: State, history: Sequence[RoundRecord] = ()) -> Iterator[tuple[State, list[RoundRecord]]]:
        """Go on from `state`, and yield the state and the whole history after each round."""
        history = list(history)
        while state.round < self.rounds and not self._stalled(history):
            state, record = self._play(state)
            history.append(record)
            yield state, history

    def validate(self, state: State, *, final: bool = False) -> dict[str, Scores]:
        """Each answering site's scores for the models that the strategy would send it."""
        requests = {
            site: replace(self.strategy.request(state, site), action="evaluate", final=final) for site in self.sites
        }
        replies = self.transport.exchange(requests, deadline=self.deadline)
        self._require_quorum(state, {site: why for site, why in replies.items() if isinstance(why, str)})
        return {site: reply.scores for site, reply in replies.items() if isinstance(reply, Reply)}

    def _play(self, state: State) -> tuple[State, RoundRecord]:
        started = time.monotonic()
        present = {site: {"seconds": 0.0, "bytes_down": 0, "bytes_up": 0} for site in self.sites}
        absent: dict[str, str] = {}
        while True:
            state = self.strategy.aggregate(state, self._collect(state, present, absent))
            if not state.pending:
                break
        state = replace(state, round=state.round + 1)
        if self.validate_every and state.round % self.validate_every == 0 and state.round < self.rounds:
            for site, scores in self.validate(state).items():
                present.get(site, {})["validation"] = scores  # type: ignore[assignment]
        return state, {
            "round": state.round - 1,
            "seconds": time.monotonic() - started,
            "sites": present,
            "absent": absent,
        }

    def _collect(self, state: State, present: dict[str, dict[str, Any]], absent: dict[str, str]) -> dict[str, Reply]:
        """One exchange. A site that gives no usable update moves from `present` to `absent`."""
        requests = {site: self.strategy.request(state, site) for site in present}
        replies = self.transport.exchange(requests, deadline=self.deadline)
        updates = {}
        for site, request in requests.items():
            reply = replies[site]
            if (
                why := reply
                if isinstance(reply, str)
                else self.strategy.objection(request, reply) or _lacks_loss(request, reply)
            ):
                absent[site] = why
                del present[site]
                continue
            assert isinstance(reply, Reply)
            updates[site], record = reply, present[site]
            record["seconds"] += reply.seconds
            record["bytes_down"] += size_in_bytes(request.models)
            record["bytes_up"] += size_in_bytes(reply.models)
            if request.action == "train":
                record.update(samples=reply.samples, training=reply.scores)
        self._require_quorum(state, absent)
        return updates

    def _require_quorum(self, state: State, absent: Mapping[str, str]) -> None:
        usual = len(self.sites) if self.deadline is None else len(self.sites) // 2 + 1
        quorum = min(self.quorum or usual, len(self.sites))
        if len(self.sites) - len(absent) < quorum:
            reasons = "; ".join(f"{site}: {why}" for site, why in absent.items())
            raise RunError(f"Round {state.round} needs {quorum} of {len(self.sites)} sites ({reasons}).")

    def _stalled(self, history: Sequence[RoundRecord]) -> bool:
        if not self.patience or len(history) <= self.patience:
            return False
        losses = [training_loss(record) for record in history]
        return min(losses[-self.patience :]) > (1 - LEAST_FALL) * min(losses[: -self.patience])


def _lacks_loss(request: Request, reply: Reply) -> str | None:
    losses = [each.get("loss", math.nan) if name in request.models else math.nan for name, each in reply.scores.items()]
    return None if request.action != "train" or (losses and math.isfinite(sum(losses))) else "its loss is not finite"


def training_loss(record: RoundRecord) -> float:
    """The loss of the last model to train, which gives the final mask, weighted by samples over sites."""
    last = [(site, list(site["training"])[-1]) for site in record["sites"].values() if "training" in site]
    total = sum(site["samples"][name] for site, name in last)
    return float(sum(site["training"][name]["loss"] * site["samples"][name] for site, name in last) / total)
