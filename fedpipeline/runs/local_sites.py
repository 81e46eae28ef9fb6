"""A run whose scans are on this machine: the federation, each site's adapted copy and, on request, the baselines."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from fedpipeline.datasets.cohort import Cohort
from fedpipeline.federation.embedded import EmbeddedTransport
from fedpipeline.federation.messages import Scores, Transport
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.rounds import Rounds
from fedpipeline.federation.site import AbortedError, Site
from fedpipeline.federation.strategies.averaging import Alone, FedAvg, State, halfway
from fedpipeline.parallel import abandoning
from fedpipeline.reporting.report import Pictures
from fedpipeline.runs.course import Experiment
from fedpipeline.runs.pictures import pictures_of
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.run_folder import RunFolder
from fedpipeline.runs.settings_file import ADAPTED
from fedpipeline.storage import folder_names

ADAPTING_RATE = 0.4  # of the federation's learning rate


class LocalExperiment(Experiment):
    """Setting `stop` ends the training of sites by themselves with an `AbortedError`."""

    def __init__(
        self, recipe: Recipe, folder: RunFolder, cohorts: Mapping[str, Cohort], *, threads: int, progress: Progress
    ) -> None:
        super().__init__(recipe, folder, progress)
        self.cohorts, self.threads, self.own_models = cohorts, threads, recipe.own_models()
        self.stop: Event | None = None
        self.metrics["simulated"] = any(cohort.simulated for cohort in cohorts.values())
        self.metrics["sites"] = {n: {"train": len(c.train), "validate": len(c.validate)} for n, c in cohorts.items()}

    def run(self) -> dict[str, Any]:
        """Train, store the results, and return the content of `metrics.json`."""
        transport = self.transport("federated")
        state = self.federate(transport)
        self.write_bundles(state)
        if rounds := self.settings.rounds_to_adapt:
            self.write_adapted(self.adapt(State(models=state.models, widths=state.widths), rounds))
        if self.settings.compare:
            self.train_alone(state.round)
            self.train_pooled(state.round, transport)
        self.finish()
        return self.metrics

    def pictures(self) -> Pictures | None:
        with abandoning(ThreadPoolExecutor(self.threads)) as pool:
            return pictures_of(self.folder.path, self.cohorts, pool)

    def site(self, arm: str, name: str, **changes: Any) -> Site:
        """`changes` replace arguments of `Site`."""
        number = sorted(self.cohorts).index(name) if name in self.cohorts else 0  # its name may be no file name
        arguments: dict[str, Any] = {
            "bundles": self.bundles,
            "cohort": self.cohorts.get(name),
            "seed": self.settings.seed,
            "local_epochs": self.settings.local_epochs,
            "first_epochs": self.settings.first_epochs,
            "own_models": self.own_models.get(name),
            "rate": self.settings.rate,
            "folder": self.folder.checkpoints / arm / f"site-{number}",
            "on_step": partial(self.progress.step, name),
            "stop": self.stop,
        }
        return Site(name, **arguments | changes)

    def transport(self, arm: str, **changes: Any) -> EmbeddedTransport:
        return EmbeddedTransport({name: self.site(arm, name, **changes) for name in self.cohorts}, threads=self.threads)

    def apart(self, arm: str, rounds: int, **changes: Any) -> Rounds:
        """Rounds in which each site keeps to its own weights."""
        return Rounds(
            transport=self.transport(arm, **changes), strategy=Alone(), sites=list(self.cohorts), rounds=rounds
        )

    def adapt(self, start: State, rounds: int, arm: str = "adapted") -> State:
        """Each site fine-tunes `start` by itself, and keeps the mean of the two. The result's `memory` holds those.

        One model has to compromise between the sites' scanners and labelling habits. Fine-tuning undoes that, and the
        mean keeps a site of two or three subjects from forgetting the others'.
        """
        epochs = self.settings.local_epochs
        apart = self.apart(
            arm,
            rounds,
            bundles={name: bundle.having(epochs=rounds * epochs) for name, bundle in self.bundles.items()},
            first_epochs=epochs,
            own_models=None,
            rate=ADAPTING_RATE * self.settings.rate,
        )
        if len(self.cohorts) > 1 and (self.settings.deadline or self.settings.quorum):
            apart = replace(apart, deadline=self.settings.deadline, quorum=1)  # no site needs another's result
        with self._stoppable():
            tuned = self.train(arm, apart, start).memory
            means = {site: halfway(start.memory.get(site, start.models), models) for site, models in tuned.items()}
            self.score(arm, replace(apart, sites=list(means)), state := replace(start, round=rounds, memory=means))
        return state

    def write_adapted(self, state: State) -> None:
        folders = folder_names(list(self.cohorts))
        self.metrics["adapted_models"] = {site: f"{ADAPTED}/{folders[site]}" for site in state.memory}
        for site, place in self.metrics["adapted_models"].items():
            entry = self.metrics["sites"][site]
            origin = f"Trained by a federation, then adapted to one of its sites. Subjects there: {entry['train']}."
            self.write_model(
                self.folder.path / place, replace(state, models=state.memory[site]), origin, [entry.get("adapted", {})]
            )

    def train_alone(self, rounds: int) -> dict[str, Scores]:
        """Each site by itself, for its own steps."""
        alone = self.apart("alone", rounds)
        with self._stoppable():
            return self.score("alone", alone, self.train("alone", alone))

    def train_pooled(self, rounds: int, judges: Transport) -> dict[str, Scores]:
        """All subjects at one site, for the steps of all sites. The sites behind `judges` validate the result."""
        everyone = Cohort([record for cohort in self.cohorts.values() for record in cohort.train], [])
        # Where `steps` is None an epoch is a pass over the data, which pooling lengthens by itself.
        summed = {
            name: bundle.having(steps=(steps := bundle.config("train")["steps"]) and steps * len(self.cohorts))
            for name, bundle in self.bundles.items()
        }
        site = self.site("pooled", "pooled", cohort=everyone, bundles=summed, own_models=None)
        transport = EmbeddedTransport({"pooled": site}, threads=self.threads)
        pooled = Rounds(transport=transport, strategy=FedAvg(), sites=["pooled"], rounds=rounds)
        return self.score("pooled", replace(self.federation(judges), strategy=FedAvg()), self.train("pooled", pooled))

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self.stop and self.stop.is_set():
                raise AbortedError from None
            raise
