"""A run on one machine: the federation and, on request, each site alone and all data pooled."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fedpipeline.federation.embedded import EmbeddedTransport
from fedpipeline.federation.messages import Scores
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.recipe import Recipe
from fedpipeline.federation.rounds import RoundRecord, Rounds, training_loss
from fedpipeline.federation.run_folder import RunFolder
from fedpipeline.federation.site import Site
from fedpipeline.federation.strategies import Alone, FedAvg, State, Strategy
from fedpipeline.imaging.cohort import Cohort
from fedpipeline.reporting.metrics import mean_scores
from fedpipeline.reporting.report import write_report
from fedpipeline.training.bundle import Bundle, complete


class Experiment:
    """Each of the three arms starts from the same weights, and resumes from its own checkpoint."""

    def __init__(
        self, recipe: Recipe, folder: RunFolder, cohorts: Mapping[str, Cohort], *, threads: int, progress: Progress
    ) -> None:
        self.settings, self.bundles, self.folder = recipe.settings, recipe.bundles, folder
        self.start, self.strategy, self.own_models = recipe.first_state(), recipe.strategy, recipe.own_models()
        self.cohorts, self.threads, self.progress = cohorts, threads, progress
        self.metrics: dict[str, Any] = {
            "finished": False,
            "simulated": any(cohort.simulated for cohort in cohorts.values()),
            "task": recipe.task.name,
            "classes": list(recipe.task.classes),
            "rule": recipe.task.rule,
            "sites": {name: {"train": len(c.train), "validate": len(c.validate)} for name, c in cohorts.items()},
            "rounds": [],
        }

    def run(self) -> dict[str, Any]:
        """Train, store the results, and return the content of `metrics.json`."""
        settings = self.settings
        federation = replace(
            self._rounds("federated", self.strategy, self.cohorts, self.bundles, settings.rounds),
            patience=settings.patience,
            deadline=settings.deadline,
            quorum=settings.quorum,
            validate_every=settings.validate_every,
        )
        state = self._train("federated", federation)
        scores = self._score("federated", federation, state)
        for site, record in self.metrics["rounds"][-1]["sites"].items():
            record["validation"] = scores.get(site, {})
        self._write_bundles(state, scores)
        if settings.compare:
            self._compare(federation, state.round)
        write_report(self.folder.path / "report.html", self.metrics, settings.as_yaml())
        self.metrics["finished"] = True
        self.folder.write_metrics(self.metrics)
        return self.metrics

    def _compare(self, federation: Rounds, rounds: int) -> None:
        alone = self._rounds("alone", Alone(), self.cohorts, self.bundles, rounds)
        self._score("alone", alone, self._train("alone", alone))

        everyone = Cohort([record for cohort in self.cohorts.values() for record in cohort.train], [])
        # Where `steps` is None an epoch is a pass over the data, which pooling lengthens by itself.
        summed = {
            name: bundle.having(steps=(steps := bundle.config("train")["steps"]) and steps * len(self.cohorts))
            for name, bundle in self.bundles.items()
        }
        pooled = self._rounds("pooled", FedAvg(), {"pooled": everyone}, summed, rounds)
        self._score("pooled", federation, self._train("pooled", pooled))

    def _rounds(
        self, arm: str, strategy: Strategy, cohorts: Mapping[str, Cohort], bundles: Mapping[str, Bundle], rounds: int
    ) -> Rounds:
        sites = {
            name: Site(
                name,
                bundles,
                cohorts[name],
                seed=self.settings.seed,
                local_epochs=self.settings.local_epochs,
                first_epochs=self.settings.first_epochs,
                own_models=None if arm == "pooled" else self.own_models.get(name),
                folder=self.folder.checkpoints / arm / f"site-{number}",  # a site's name may be no file name
                on_step=partial(self.progress.step, name),
            )
            for number, name in enumerate(sorted(cohorts))
        }
        transport = EmbeddedTransport(sites, threads=self.threads)
        return Rounds(transport=transport, strategy=strategy, sites=list(cohorts), rounds=rounds)

    def _train(self, arm: str, rounds: Rounds) -> State:
        stored = self.folder.load(arm) or (self.start, [])
        state, history = stored
        self.progress.start(arm, sites=len(rounds.sites), done=state.round, rounds=rounds.rounds)
        self._publish(arm, history)
        for state, history in rounds.run(*stored):
            self.folder.save(arm, state, history)
            self._publish(arm, history)
            for site, why in history[-1]["absent"].items():
                self.progress.note(f"{site} was left out of round {state.round - 1}: {why}.")
            self.progress.round(state.round, training_loss(history[-1]))
        return state

    def _publish(self, arm: str, history: list[RoundRecord]) -> None:
        self.metrics["rounds" if arm == "federated" else f"{arm}_rounds"] = history
        self.folder.write_metrics(self.metrics)

    def _score(self, arm: str, rounds: Rounds, state: State) -> dict[str, Scores]:
        scores = rounds.validate(state)
        for site, each in scores.items():
            self.metrics["sites"][site][arm] = each
        return scores

    def _write_bundles(self, state: State, scores: Mapping[str, Scores]) -> None:
        self.progress.note("Writing the bundles.")
        subjects = sum(len(cohort.train) for cohort in self.cohorts.values())
        origin = (
            f"Trained by a federation. Sites: {len(self.cohorts)}. Subjects: {subjects}. "
            f"Rounds: {state.round}. Preset: {self.settings.preset}."
        ) + " The data were simulated, and so are the scores." * self.metrics["simulated"]
        for name, bundle in self.bundles.items():
            means = mean_scores([each[name] for each in scores.values() if each])
            bundle.widened(state.widths.get(name)).write(
                self.folder.path / "bundles" / name, complete(name, state.models), origin=origin, scores=means
            )
