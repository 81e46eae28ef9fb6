"""Running a network over whole scans, and scoring it on their own grids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.engines import IterationEvents, SupervisedEvaluator

from fedpipeline.datasets.subjects import Subject
from fedpipeline.errors import InputError
from fedpipeline.networks import ThreshNet
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import restore
from fedpipeline.preprocessing.slices import Slicing, stacked
from fedpipeline.reporting.learned import FOUND, ON_TRAINING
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
    """A handler that reports each class's overlap scores, such as `dice_wm`, as means over subjects.

    Classes that a label has drawn as one are scored as one, and those that it has not drawn are left out.
    `found_dice_<class>` is a mean over only the subjects that have the class.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.classes = task, task.classes
        self.scores: list[dict[str, float]] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self.scores.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update(mean_scores(self.scores)))

    def score(self, item: Item) -> dict[str, float]:
        subject: Subject = item["subject"]
        scores: dict[str, float] = {}
        for key, each in _scores_as_drawn(item["pred"], subject.truth, self.task.mask_values, subject).items():
            scores |= {f"{metric}_{key}": value for metric, value in each.items()}
            if subject.drawn[key].ml:
                scores[FOUND + key] = each["dice"]
        return scores

    def _add(self, engine: Any) -> None:
        if engine.state.output:
            self.scores.append(self.score(engine.state.output))


class WholeLesion(ClassScores):
    """Reports `whole_dice`, of all classes as one, and `rule_dice`, of the threshold rule against the same truth."""

    def score(self, item: Item) -> dict[str, float]:
        subject: Subject = item["subject"]
        if not all(subject.groups[1:]):
            return {}  # a part of the lesion is not drawn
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
                restore(ClassMaps.of_masks([mask]), subject.geometry) > 0, subject.truth == channel
            )["dice"]
            for channel, (name, mask) in enumerate(zip(self.classes, masks, strict=True), 1)
            if name in subject.drawn
        }


def training_dice(
    evaluator: SupervisedEvaluator, subjects: Sequence[Subject], validated: Mapping[str, float]
) -> dict[str, float]:
    """`training_dice_<class>` for each class that the `validated` scores lack, from as few subjects as have them.

    It measures nothing but whether the class was learned at all.
    """
    marked = [{key for key, ml in each.volumes_ml.items() if ml and FOUND + key not in validated} for each in subjects]
    due, scores = set[str]().union(*marked), dict[str, float]()
    while due:
        # Of the subjects with the most classes, that with the largest ones: a speck of lesion proves little.
        subject, keys = max(
            ((each, keys & due) for each, keys in zip(subjects, marked, strict=True)),
            key=lambda pair: (len(pair[1]), sum(pair[0].drawn[key].ml for key in sorted(pair[1]))),
        )
        with evaluator.mode(evaluator.network):
            [maps] = evaluator.inferer(torch.from_numpy(subject.image)[None], evaluator.network)
        channels = np.arange(len(subject.groups))
        each = _scores_as_drawn(maps.most_likely(subject.shape), subject.label, channels, subject)
        scores |= {ON_TRAINING + key: each[key]["dice"] for key in sorted(keys)}
        due -= keys
    return scores


def _scores_as_drawn(
    mask: np.ndarray, truth: np.ndarray, values: np.ndarray, subject: Subject
) -> dict[str, dict[str, float]]:
    """The overlap scores of what the subject's label shows. `mask` holds the `values` of the output channels."""
    marked = (mask > 0) | (truth > 0)  # the rest is only counted, which matters with many classes
    task, channels = subject.files.task, np.zeros(values.max() + 1, np.uint8)
    channels[values], true = np.arange(len(values)), truth[marked]
    predicted = task.as_drawn(channels[mask[marked]], true, subject.groups)
    return {
        key: overlap_scores(predicted == channel, true == channel, voxels=mask.size)
        for key, (channel, *_) in task.drawn_in(subject.groups).items()
    }
