"""A run whose scans are on this machine: the federation and, on request, each site alone and all data pooled."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from fedpipeline.federation.embedded import EmbeddedTransport
from fedpipeline.federation.experiment import Experiment
from fedpipeline.federation.messages import Models, Scores, Transport
from fedpipeline.federation.pictures import pictures_of
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.recipe import Recipe
from fedpipeline.federation.rounds import Rounds
from fedpipeline.federation.run_folder import RunFolder
from fedpipeline.federation.site import AbortedError, Site
from fedpipeline.federation.strategies import Alone, FedAvg
from fedpipeline.imaging.cohort import Cohort
from fedpipeline.parallel import abandoning
from fedpipeline.reporting.report import Pictures
from fedpipeline.training.bundle import Bundle


class LocalExperiment(Experiment):
    def __init__(
        self, recipe: Recipe, folder: RunFolder, cohorts: Mapping[str, Cohort], *, threads: int, progress: Progress
    ) -> None:
        super().__init__(recipe, folder, progress)
        self.cohorts, self.threads, self.own_models = cohorts, threads, recipe.own_models()
        self.metrics["simulated"] = any(cohort.simulated for cohort in cohorts.values())
        self.metrics["sites"] = {n: {"train": len(c.train), "validate": len(c.validate)} for n, c in cohorts.items()}

    def run(self) -> dict[str, Any]:
        """Train, store the results, and return the content of `metrics.json`."""
        transport = self.transport("federated")
        state = self.federate(transport)
        self.write_bundles(state)
        if self.settings.compare:
            self.train_alone(state.round)
            self.train_pooled(state.round, transport)
        self.finish()
        return self.metrics

    def pictures(self) -> Pictures | None:
        with abandoning(ThreadPoolExecutor(self.threads)) as pool:
            return pictures_of(self.folder.path, self.cohorts, pool)

    def site(self, arm: str, name: str) -> Site:
        number = sorted(self.cohorts).index(name)  # a site's name may be no file name
        return self._site(f"{arm}/site-{number}", name, self.cohorts[name], self.bundles, self.own_models.get(name))

    def transport(self, arm: str) -> EmbeddedTransport:
        return EmbeddedTransport({name: self.site(arm, name) for name in self.cohorts}, threads=self.threads)

    def apart(self, rounds: int, stop: Event | None = None) -> Rounds:
        """Rounds in which each site keeps to its own weights."""
        transport = self.transport("alone")
        for site in transport.sites.values():
            site.stop = stop
        return Rounds(transport=transport, strategy=Alone(), sites=list(self.cohorts), rounds=rounds)

    def train_alone(self, rounds: int, stop: Event | None = None) -> dict[str, Scores]:
        """Each site by itself, for its own steps. Setting `stop` ends it with an `AbortedError`."""
        alone = self.apart(rounds, stop)
        try:
            return self.score("alone", alone, self.train("alone", alone))
        except Exception:
            if stop and stop.is_set():
                raise AbortedError from None
            raise

    def train_pooled(self, rounds: int, judges: Transport) -> dict[str, Scores]:
        """All subjects at one site, for the steps of all sites. The sites behind `judges` validate the result."""
        everyone = Cohort([record for cohort in self.cohorts.values() for record in cohort.train], [])
        # Where `steps` is None an epoch is a pass over the data, which pooling lengthens by itself.
        summed = {
            name: bundle.having(steps=(steps := bundle.config("train")["steps"]) and steps * len(self.cohorts))
            for name, bundle in self.bundles.items()
        }
        site = self._site("pooled/site-0", "pooled", everyone, summed)
        transport = EmbeddedTransport({"pooled": site}, threads=self.threads)
        pooled = Rounds(transport=transport, strategy=FedAvg(), sites=["pooled"], rounds=rounds)
        return self.score("pooled", replace(self.federation(judges), strategy=FedAvg()), self.train("pooled", pooled))

    def _site(
        self, place: str, name: str, cohort: Cohort, bundles: Mapping[str, Bundle], own: Models | None = None
    ) -> Site:
        return Site(
            name,
            bundles,
            cohort,
            seed=self.settings.seed,
            local_epochs=self.settings.local_epochs,
            first_epochs=self.settings.first_epochs,
            own_models=own,
            rate=self.settings.rate,
            folder=self.folder.checkpoints / place,
            on_step=partial(self.progress.step, name),
        )
