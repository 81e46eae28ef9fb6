"""What a run stores as it goes: its checkpoints, its scores, its models and its report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedpipeline.federation.messages import Scores
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.rounds import RoundRecord, Rounds, training_loss
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.reporting.learned import unlearned_classes
from fedpipeline.reporting.metrics import mean_scores
from fedpipeline.reporting.report import Pictures, write_report
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.run_folder import RunFolder
from fedpipeline.training.bundle import complete


class RunRecord:
    """`metrics` is the content of `metrics.json`. Each arm (federated, adapted, alone, pooled) has a checkpoint."""

    def __init__(self, recipe: Recipe, folder: RunFolder, progress: Progress) -> None:
        self.recipe, self.settings, self.folder, self.progress = recipe, recipe.settings, folder, progress
        self.start, self.strategy = recipe.first_state(), recipe.strategy
        self.metrics: dict[str, Any] = {
            "finished": False,
            "simulated": False,
            "task": recipe.task.name,
            "classes": list(recipe.task.classes),
            "all_csf": recipe.task.all_csf,
            "rule": recipe.task.rule,
            "unlearned": recipe.unlearned_at_start(),
            "sites": {},
            "rounds": [],
        }

    def train(self, arm: str, rounds: Rounds, start: State | None = None) -> State:
        """Run an arm's remaining rounds, and store each."""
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

    def enter_scores(self, arm: str, scores: Mapping[str, Scores]) -> None:
        for site, each in scores.items():
            self.metrics["sites"][site][arm] = each

    def unlearned_by(self, scores: Sequence[Scores]) -> list[str]:
        """The classes that these sites' scores show a model not to have learned. Others stay as they were."""
        finals = [each.get(self.recipe.final_name, {}) for each in scores]
        return unlearned_classes(finals, self.recipe.task, otherwise=self.metrics["unlearned"])

    def write_bundles(self, state: State, subjects: Sequence[int] | None = None) -> None:
        """Store the shared model. `subjects` are each site's, where the metrics do not list every site."""
        self.progress.note("Writing the bundles.")
        sites = self.metrics["sites"].values()
        subjects = subjects or [site["train"] for site in sites]
        origin = (
            f"Trained by a federation. Sites: {len(subjects)}. Subjects: {sum(subjects)}. "
            f"Rounds: {state.round}. Preset: {self.settings.preset}."
        )
        scores = [site.get("federated", {}) for site in sites]
        self.write_model(self.folder.path, state, origin, scores, self.metrics["unlearned"])

    def write_model(
        self, folder: Path, state: State, origin: str, scores: Sequence[Scores], unlearned: Sequence[str]
    ) -> None:
        """Store every bundle under `folder`, with the mean of the sites' `scores`."""
        if self.metrics["simulated"]:
            origin += " The data were simulated, and so are the scores."
        for name, bundle in self.recipe.bundles.items():
            bundle.widened(state.widths.get(name)).write(
                folder / "bundles" / name,
                complete(name, state.models),
                origin=origin,
                scores=mean_scores([each[name] for each in scores if each.get(name)]),
                unlearned=unlearned if name == self.recipe.final_name else (),
            )

    def finish(self, pictures: Pictures | None) -> None:
        write_report(self.folder.path / "report.html", self.metrics, self.settings.as_yaml(), pictures)
        self.metrics["finished"] = True
        self.folder.write_metrics(self.metrics)

    def _publish(self, arm: str, history: list[RoundRecord]) -> None:
        self.metrics["rounds" if arm == "federated" else f"{arm}_rounds"] = history
        self.folder.write_metrics(self.metrics)
