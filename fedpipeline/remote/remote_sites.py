"""A run's sites as its server sees them: at the far end of the network transport."""

from collections.abc import Sequence
from typing import Literal

from fedpipeline.federation.messages import Reply, Scores
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.remote.folders import ServerFolder
from fedpipeline.remote.transport import NetworkTransport
from fedpipeline.runs.course import Baseline
from fedpipeline.runs.record import RunRecord

COLLECTION_SECONDS = 120.0  # the least that a finished run waits for the sites to take the result
ORDERS = {
    "adapted": ("adapt", "Each site now adapts the model to its own scans."),
    "alone": ("alone", "Each site now trains alone, for comparison."),
}


class RemoteSites:
    """`Sites` across a network. Their scans cannot be pooled or shown."""

    baselines: Sequence[Baseline] = ("alone",)

    def __init__(self, record: RunRecord, transport: NetworkTransport) -> None:
        self.record, self.settings, self.transport = record, record.settings, transport
        self.reveal_model = not self.settings.secure_aggregation

    def count_subjects(self) -> None:
        metrics = self.record.metrics
        for name in self.settings.sites:
            entry = metrics["sites"].setdefault(name, {"train": 0, "validate": 0})
            if hello := self.transport.joined.get(name):
                entry.update(train=hello.train, validate=hello.validation)
                metrics["simulated"] |= hello.simulated

    def train_separately(self, arm: Literal["adapted"] | Baseline, start: State, rounds: int) -> dict[str, Scores]:
        (action, note), metrics = ORDERS[arm], self.record.metrics
        self.record.progress.note(note)
        fields = {"action": action, "round": rounds, "widths": start.widths, "unlearned": metrics["unlearned"]}
        orders = {site: (fields, start.models) for site, each in metrics["sites"].items() if "federated" in each}
        deadline, scores = self.settings.deadline and self.settings.deadline * (rounds + 1), {}
        for site, reply in self.transport.order(orders, deadline=deadline).items():
            if isinstance(reply, Reply):
                scores[site] = reply.scores
            else:
                self.record.progress.note(f"{site} has no score as {arm}: {reply}.")
        return scores

    def pictures(self) -> None:
        return None

    def hand_out(self, state: State, folder: ServerFolder) -> None:
        """Give each site the result. It learns who took part and with how many subjects, but no other site's scores."""
        metrics, orders = self.record.metrics, {}
        fields = {
            "action": "keep",
            "round": state.round,
            "subjects": {name: each["train"] for name, each in metrics["sites"].items()},
            "adapt_rounds": self.settings.rounds_to_adapt,
            "unlearned": metrics["unlearned"],
        }
        for site in set(self.settings.sites) - set(folder.collected):
            history = [
                record | {"sites": {name: each if name == site else {} for name, each in record["sites"].items()}}
                for record in metrics["rounds"]
            ]
            final = self.record.strategy.request(state, site)
            orders[site] = fields | {"history": history, "widths": final.widths}, final.models
        folder.collect(*metrics["sites"].keys() - self.settings.sites.keys())
        deadline = max(self.settings.deadline or 0, COLLECTION_SECONDS)
        self.transport.order(orders, deadline=deadline, on_reply=folder.collect)
        if missing := sorted(orders.keys() - set(folder.collected)):
            note = f"{', '.join(missing)} did not take the result. Repeat this command to offer it again."
            self.record.progress.note(note)
