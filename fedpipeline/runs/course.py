"""The course of a run, wherever its sites are: train, adapt, compare, report."""

from collections.abc import Sequence
from typing import Literal, Protocol

from fedpipeline.federation.messages import Scores, Transport
from fedpipeline.federation.rounds import Rounds
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.reporting.report import Pictures
from fedpipeline.runs.record import RunRecord

Baseline = Literal["alone", "pooled"]


class Sites(Protocol):
    """A run's sites, on this machine or across a network.

    Attributes:
        transport: carries the rounds of the federation.
        baselines: what these sites can be compared with.
        reveal_model: whether the averaged weights can be read here, and so be stored as bundles.
    """

    baselines: Sequence[Baseline]
    reveal_model: bool

    @property
    def transport(self) -> Transport: ...

    def count_subjects(self) -> None:
        """Enter each site's numbers of subjects in the record."""

    def train_separately(self, arm: Literal["adapted"] | Baseline, start: State, rounds: int) -> dict[str, Scores]:
        """Train from `start` outside the federation, and return each site's scores. No weights leave a site."""

    def pictures(self) -> Pictures | None:
        """The report's pictures, if the scans are here."""


def run_course(record: RunRecord, sites: Sites) -> State:
    """Run all that is left to do, and return the federation's last state."""
    state, settings = federate(record, sites), record.settings
    conclude(record, sites, state, settings.rounds_to_adapt, sites.baselines if settings.compare else ())
    return state


def federation_rounds(record: RunRecord, transport: Transport) -> Rounds:
    settings = record.settings
    return Rounds(
        transport=transport,
        strategy=record.strategy,
        sites=list(settings.sites),
        rounds=settings.most_rounds,
        patience=settings.patience,
        deadline=settings.deadline,
        quorum=settings.least_sites,
        validate_every=settings.validate_every,
    )


def federate(record: RunRecord, sites: Sites) -> State:
    """Run the federation's remaining rounds, and validate the result."""
    sites.count_subjects()
    state = record.train("federated", rounds := federation_rounds(record, sites.transport))
    scores = rounds.validate(state, final=True)
    sites.count_subjects()  # a site may have joined meanwhile
    record.enter_scores("federated", scores)
    record.metrics["unlearned"] = record.unlearned_by(list(scores.values()))
    for site, entry in record.metrics["rounds"][-1]["sites"].items():
        entry["validation"] = scores.get(site, {})
    return state


def conclude(
    record: RunRecord,
    sites: Sites,
    state: State,
    adapt_rounds: int,
    baselines: Sequence[Baseline],
    subjects: Sequence[int] | None = None,
) -> None:
    """Store the federated model, adapt it to each site, train the baselines, and write the report."""
    if sites.reveal_model:
        record.write_bundles(state, subjects)
    else:
        record.progress.note("The model is encrypted, so only the sites write bundles.")
    if adapt_rounds:
        shared = State(models=state.models, widths=state.widths)
        record.enter_scores("adapted", sites.train_separately("adapted", shared, adapt_rounds))
    for arm in baselines:
        record.enter_scores(arm, sites.train_separately(arm, record.start, state.round))
    record.finish(sites.pictures())
