"""Running a network over whole scans, and scoring it on their own grids."""

from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.engines import IterationEvents, SupervisedEvaluator

from fedpipeline.datasets.subjects import Subject
from fedpipeline.errors import InputError
from fedpipeline.networks import ThreshNet
from fedpipeline.preprocessing.conform import restore
from fedpipeline.preprocessing.slices import Slicing, stacked
from fedpipeline.reporting.metrics import mean_scores, overlap_scores
from fedpipeline.tasks import Task
from fedpipeline.training.trainers.rewards import best_actions, slice_tallies
from fedpipeline.training.transforms.whole_scans import Item


class ScanEvaluator(SupervisedEvaluator):
    """Takes scans one at a time, uncollated, so that each keeps its geometry.

    A scan that cannot be used does not stop the others. One error at the end names them all.
    """

    def __init__(self, *, dataset: Dataset, **kwargs: Any) -> None:
        super().__init__(val_data_loader=range(len(dataset)), epoch_length=len(dataset), decollate=False, **kwargs)
        self.dataset, self.problems = dataset, list[str]()

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self.problems = []
        super().run(global_epoch)
        if self.problems:
            raise InputError("\n".join(self.problems))

    def _iteration(self, engine: SupervisedEvaluator, batchdata: Any) -> Item:
        try:
            item = self.dataset[batchdata]
            with self.mode(self.network):
                self.state.output = {**item, "pred": self.inferer(item["image"][None], self.network)[0]}
            self.state.batch = item
            self.fire_event(IterationEvents.MODEL_COMPLETED)
        except RuntimeError as wrapped:
            if not (error := input_error_in(wrapped)):
                raise
            self.problems.append(str(error))
            return {}
        return dict(self.state.output)


def input_error_in(error: BaseException | None) -> InputError | None:
    """MONAI wraps what a transform raises, once for each `Compose`."""
    return error if error is None or isinstance(error, InputError) else input_error_in(error.__cause__)


class ClassScores:
    """A handler that reports each class's overlap scores, such as `dice_wm`, as means over subjects."""

    def __init__(self, task: Task) -> None:
        self.task, self.classes = task, task.classes
        self.scores: list[dict[str, float]] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self.scores.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update(mean_scores(self.scores)))

    def score(self, item: Item) -> dict[str, float]:
        return {
            f"{metric}_{name}": value
            for channel, name in enumerate(self.classes, 1)
            for metric, value in overlap_scores(
                item["pred"] == self.task.values[name], item["subject"].truth == channel
            ).items()
        }

    def _add(self, engine: Any) -> None:
        if engine.state.output:
            self.scores.append(self.score(engine.state.output))


class WholeLesion(ClassScores):
    """Reports `whole_dice`, of all classes as one, and `rule_dice`, of the threshold rule against the same truth."""

    def score(self, item: Item) -> dict[str, float]:
        subject: Subject = item["subject"]
        masks = {"whole_dice": item["pred"] > 0} | ({"rule_dice": subject.by_rule} if self.task.rule else {})
        return {name: overlap_scores(mask, subject.truth > 0)["dice"] for name, mask in masks.items()}


class BestThresholds(ClassScores):
    """Reports `best_dice_<class>`: the Dice of levels chosen with the truth in hand, which bounds any agent.

    With several planes it is that of the first.
    """

    def __init__(self, task: Task, slicing: Slicing, threshnet: ThreshNet) -> None:
        super().__init__(task)
        self.plane, self.threshnet = slicing.planes[0], threshnet

    def score(self, item: Item) -> dict[str, float]:
        subject: Subject = item["subject"]
        scaled, tallies = slice_tallies(self.threshnet, subject, self.plane)
        masks = np.zeros((len(self.classes), *subject.shape), np.float32)
        stacked(masks, self.plane)[:] = self.threshnet.threshold(scaled, best_actions(tallies))
        return {
            f"best_dice_{name}": overlap_scores(
                restore([1 - mask, mask], subject.geometry) > 0, subject.truth == channel
            )["dice"]
            for channel, (name, mask) in enumerate(zip(self.classes, masks, strict=True), 1)
        }
