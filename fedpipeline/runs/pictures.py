"""The report's pictures: a run's final model on the validation scans that are on this machine."""

from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from PIL import Image

from fedpipeline.datasets.cohort import Cohort, load_record
from fedpipeline.datasets.subjects import Subject
from fedpipeline.inference.model import Model
from fedpipeline.inference.overlay import painted, three_planes
from fedpipeline.io.volume import Volume
from fedpipeline.networks import ThreshNet
from fedpipeline.preprocessing.conform import restore
from fedpipeline.preprocessing.slices import AXIS, cut
from fedpipeline.reporting.metrics import overlap_scores
from fedpipeline.reporting.report import Pictures, Shown
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.weights import load_weights


def pictures_of(run: Path, cohorts: Mapping[str, Cohort], pool: Executor) -> Pictures | None:
    """The best and the worst validation case, or None without any. They show conformed scans."""
    model, scored = Model(run), []
    for site, cohort in cohorts.items():
        for record in cohort.validate:
            subject = load_record(record, model.task)
            mask = restore(model.probabilities(subject.image, pool), subject.geometry)
            mask = model.task.as_drawn(mask, subject.truth, subject.groups)
            marked = (mask > 0) | (subject.truth > 0)
            mask, truth = mask[marked], subject.truth[marked]
            channels = [each.channel for each in subject.drawn.values()]
            dice = mean(overlap_scores(mask == each, truth == each, voxels=marked.size)["dice"] for each in channels)
            scored.append((dice, f"{record['name']} at {site}", subject))
    if not scored:
        return None
    scored.sort(key=lambda each: (any(each[2].volumes_ml.values()), each[0]))  # an empty truth makes no best case
    best, worst = scored[-1], min(scored, key=lambda each: each[0])
    cases, steps = [], list[Image.Image]()
    for rank, (dice, name, subject) in ({"Only": best} if best is worst else {"Best": best, "Worst": worst}).items():
        mask, values = model.probabilities(subject.image, pool).most_likely(subject.shape), model.task.mask_values
        scan = Volume(subject.image[0], np.diag([*subject.geometry.conformed_spacing, 1]), Path())
        truth = subject.label
        if subject.all_csf is not None:  # a label of tissues
            values, mask = model.task.in_tissues(values), model.task.as_drawn(mask, truth, subject.groups)
        rows = three_planes(scan, [values[truth], values[mask]], through=truth if truth.any() else mask)
        cases.append(Shown(f"{rank} case: {name}, mean Dice {dice:.3f}", {"truth": rows[0], "model": rows[1]}))
        if "threshnet" in model.task.bundles and not steps:
            steps = _steps(run, model, subject, mask)
    return Pictures(cases, steps)


@torch.no_grad()
def _steps(run: Path, model: Model, subject: Subject, refined: np.ndarray) -> list[Image.Image]:
    """ThreshNet's mask after each of its steps on the middle slice, and then the refiner's."""
    root, plane = run / "bundles/threshnet", model.slicing.planes[0]
    network = load_weights(Bundle(root).network(), root / "models/model.pt").eval()
    assert isinstance(network, ThreshNet)
    index = subject.shape[AXIS[plane]] // 2
    window = model.slicing.window(subject.image, plane, index)
    [grey] = cut(subject.image[0], plane, index, window)
    view, maximum = network.observe(shown := torch.from_numpy(grey[None, None]))
    actions, masks = network.blank(view), []
    for _ in range(network.steps):
        actions = network.q_values(view, actions).argmax(3)
        masks.append(network.one_hot(network.threshold(shown / maximum, actions))[0].argmax(0).numpy())
    spacing = np.delete(subject.geometry.conformed_spacing, AXIS[plane])
    values = (model.task.tissues or model.task).mask_values
    masks.append(np.array(model.task.tissue_channels)[cut(refined, plane, index, window)[0]])
    return [painted(grey / 1.15, values[mask], spacing) for mask in masks]
