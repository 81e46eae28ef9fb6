"""A run's course, whatever the transport: its rounds, what is stored after each, and its results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedpipeline.federation.messages import Scores, Transport
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.rounds import RoundRecord, Rounds, training_loss
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.reporting.metrics import mean_scores
from fedpipeline.reporting.report import Pictures, write_report
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.run_folder import RunFolder
from fedpipeline.training.bundle import complete


class Experiment:
    """Each arm (federated, adapted, alone, pooled) resumes from its own checkpoint."""

    def __init__(self, recipe: Recipe, folder: RunFolder, progress: Progress) -> None:
        self.settings, self.bundles, self.folder, self.progress = recipe.settings, recipe.bundles, folder, progress
        self.start, self.strategy = recipe.first_state(), recipe.strategy
        self.metrics: dict[str, Any] = {
            "finished": False,
            "simulated": False,
            "task": recipe.task.name,
            "classes": list(recipe.task.classes),
            "rule": recipe.task.rule,
            "sites": {},
            "rounds": [],
        }

    def federation(self, transport: Transport) -> Rounds:
        settings = self.settings
        return Rounds(
            transport=transport,
            strategy=self.strategy,
            sites=list(settings.sites),
            rounds=settings.rounds,
            patience=settings.patience,
            deadline=settings.deadline,
            quorum=settings.least_sites,
            validate_every=settings.validate_every,
        )

    def federate(self, transport: Transport) -> State:
        """Run the remaining rounds, and validate the result."""
        state = self.train("federated", rounds := self.federation(transport))
        scores = self.score("federated", rounds, state)
        for site, record in self.metrics["rounds"][-1]["sites"].items():
            record["validation"] = scores.get(site, {})
        return state

    def train(self, arm: str, rounds: Rounds, start: State | None = None) -> State:
        stored = self.folder.load(arm) or (start or self.start, [])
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

    def score(self, arm: str, rounds: Rounds, state: State) -> dict[str, Scores]:
        scores = rounds.validate(state)
        for site, each in scores.items():
            self.metrics["sites"][site][arm] = each
        return scores

    def write_bundles(self, state: State, subjects: Sequence[int] | None = None) -> None:
        """`subjects` are each site's for training, where the metrics do not list every site."""
        self.progress.note("Writing the bundles.")
        sites = self.metrics["sites"].values()
        subjects = subjects or [site["train"] for site in sites]
        origin = (
            f"Trained by a federation. Sites: {len(subjects)}. Subjects: {sum(subjects)}. "
            f"Rounds: {state.round}. Preset: {self.settings.preset}."
        )
        self.write_model(self.folder.path, state, origin, [site.get("federated", {}) for site in sites])

    def write_model(self, folder: Path, state: State, origin: str, scores: Sequence[Scores]) -> None:
        """Store every bundle under `folder`, with the mean of the sites' `scores`."""
        origin += " The data were simulated, and so are the scores." * self.metrics["simulated"]
        for name, bundle in self.bundles.items():
            means = mean_scores([each[name] for each in scores if each.get(name)])
            bundle.widened(state.widths.get(name)).write(
                folder / "bundles" / name, complete(name, state.models), origin=origin, scores=means
            )

    def pictures(self) -> Pictures | None:
        """There are none where the scans are elsewhere."""
        return None

    def finish(self) -> None:
        write_report(self.folder.path / "report.html", self.metrics, self.settings.as_yaml(), self.pictures())
        self.metrics["finished"] = True
        self.folder.write_metrics(self.metrics)

    def _publish(self, arm: str, history: list[RoundRecord]) -> None:
        self.metrics["rounds" if arm == "federated" else f"{arm}_rounds"] = history
        self.folder.write_metrics(self.metrics)
