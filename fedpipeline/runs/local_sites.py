"""Sites whose scans are on this machine: all of an embedded run, or the one of a hospital that has joined a server."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from threading import Event
from typing import Any, Literal

from fedpipeline.datasets.cohort import Cohort
from fedpipeline.federation.embedded import EmbeddedTransport
from fedpipeline.federation.messages import Scores
from fedpipeline.federation.rounds import Rounds
from fedpipeline.federation.site import AbortedError, Site
from fedpipeline.federation.strategies.averaging import Alone, FedAvg, State, halfway
from fedpipeline.parallel import abandoning
from fedpipeline.reporting.report import Pictures
from fedpipeline.runs.course import Baseline, federation_rounds
from fedpipeline.runs.pictures import pictures_of
from fedpipeline.runs.record import RunRecord
from fedpipeline.runs.settings_file import ADAPTED
from fedpipeline.storage import folder_names

ADAPTING_RATE = 0.4  # of the federation's learning rate


class LocalSites:
    """`Sites` in this process. Setting `stop` ends their separate training with an `AbortedError`."""

    baselines: Sequence[Baseline] = ("alone", "pooled")
    reveal_model = True

    def __init__(self, record: RunRecord, cohorts: Mapping[str, Cohort], *, threads: int) -> None:
        self.record, self.settings, self.bundles = record, record.settings, record.recipe.bundles
        self.cohorts, self.threads, self.own_models = cohorts, threads, record.recipe.own_models()
        self.stop: Event | None = None

    @cached_property
    def transport(self) -> EmbeddedTransport:
        return self._transport("federated")

    def count_subjects(self) -> None:
        self.record.metrics["simulated"] = any(cohort.simulated for cohort in self.cohorts.values())
        for name, cohort in self.cohorts.items():
            self.record.metrics["sites"].setdefault(name, {}).update(
                train=len(cohort.train), validate=len(cohort.validate)
            )

    def train_separately(self, arm: Literal["adapted"] | Baseline, start: State, rounds: int) -> dict[str, Scores]:
        with self._stoppable():
            if arm == "adapted":
                return self._write_adapted(*self.adapt(start, rounds))
            if arm == "pooled":
                return self._train_pooled(start, rounds)
            alone = self.separate_rounds(arm, rounds)
            return alone.validate(self.record.train(arm, alone, start))

    def pictures(self) -> Pictures | None:
        with abandoning(ThreadPoolExecutor(self.threads)) as pool:
            return pictures_of(self.record.folder.path, self.cohorts, pool)

    def separate_rounds(self, arm: str, rounds: int, **changes: Any) -> Rounds:
        """Rounds in which each site keeps to its own weights. `changes` replace arguments of `Site`."""
        transport = self._transport(arm, **changes)
        return Rounds(transport=transport, strategy=Alone(), sites=list(self.cohorts), rounds=rounds)

    def adapt(self, start: State, rounds: int, arm: str = "adapted") -> tuple[State, dict[str, Scores]]:
        """Each site fine-tunes `start` by itself, and keeps the mean of the two. The state's `memory` holds those.

        One model has to compromise between the sites' scanners and labelling habits. Fine-tuning undoes that, and the
        mean keeps a site of two or three subjects from forgetting the others'.
        """
        epochs = self.settings.local_epochs
        tuning = self.separate_rounds(
            arm,
            rounds,
            bundles={name: bundle.having(epochs=rounds * epochs) for name, bundle in self.bundles.items()},
            first_epochs=epochs,
            own_models=None,
            rate=ADAPTING_RATE * self.settings.rate,
        )
        if len(self.cohorts) > 1 and (self.settings.deadline or self.settings.quorum):
            tuning = replace(tuning, deadline=self.settings.deadline, quorum=1)  # no site needs another's result
        tuned = self.record.train(arm, tuning, start).memory
        means = {site: halfway(start.memory.get(site, start.models), models) for site, models in tuned.items()}
        state = replace(start, round=rounds, memory=means)
        return state, replace(tuning, sites=list(means)).validate(state, final=True)

    def _write_adapted(self, state: State, scores: dict[str, Scores]) -> dict[str, Scores]:
        record, folders = self.record, folder_names(list(self.cohorts))
        record.metrics["adapted_models"] = {site: f"{ADAPTED}/{folders[site]}" for site in state.memory}
        for site, place in record.metrics["adapted_models"].items():
            subjects, own = len(self.cohorts[site].train), [scores.get(site, {})]
            origin = f"Trained by a federation, then adapted to one of its sites. Subjects there: {subjects}."
            adapted = replace(state, models=state.memory[site])
            record.write_model(record.folder.path / place, adapted, origin, own, record.unlearned_by(own))
        return scores

    def _train_pooled(self, start: State, rounds: int) -> dict[str, Scores]:
        """All subjects at one site, for the steps of all sites. The federation's sites validate the result."""
        everyone = Cohort([record for cohort in self.cohorts.values() for record in cohort.train], [])
        # Where `steps` is None an epoch is a pass over the data, which pooling lengthens by itself.
        summed = {
            name: bundle.having(steps=(steps := bundle.config("train")["steps"]) and steps * len(self.cohorts))
            for name, bundle in self.bundles.items()
        }
        site = self._site("pooled", "pooled", cohort=everyone, bundles=summed, own_models=None)
        transport = EmbeddedTransport({"pooled": site}, threads=self.threads)
        pooled = Rounds(transport=transport, strategy=FedAvg(), sites=["pooled"], rounds=rounds)
        validation = replace(federation_rounds(self.record, self.transport), strategy=FedAvg())
        return validation.validate(self.record.train("pooled", pooled, start))

    def _transport(self, arm: str, **changes: Any) -> EmbeddedTransport:
        sites = {name: self._site(arm, name, **changes) for name in self.cohorts}
        return EmbeddedTransport(sites, threads=self.threads)

    def _site(self, arm: str, name: str, **changes: Any) -> Site:
        number = sorted(self.cohorts).index(name) if name in self.cohorts else 0  # its name may be no file name
        arguments: dict[str, Any] = {
            "bundles": self.bundles,
            "cohort": self.cohorts.get(name),
            "seed": self.settings.seed,
            "local_epochs": self.settings.local_epochs,
            "first_epochs": self.settings.first_epochs,
            "own_models": self.own_models.get(name),
            "rate": self.settings.rate,
            "folder": self.record.folder.checkpoints / arm / f"site-{number}",
            "on_step": partial(self.record.progress.step, name),
            "stop": self.stop,
        }
        return Site(name, **arguments | changes)

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self.stop and self.stop.is_set():
                raise AbortedError from None
            raise
