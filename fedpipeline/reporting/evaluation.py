"""`evaluate`: score masks against the truth."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.cases import Case, case_name, find_cases
from fedpipeline.imaging.labels import on_grid_of, read_label
from fedpipeline.reporting.metrics import all_scores, mean_scores
from fedpipeline.tissues import NAMES, VALUES

ClassScores = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Evaluation:
    """Scores by case, class and metric; their mean over cases; and what could not be scored."""

    cases: dict[str, ClassScores]
    mean: ClassScores
    failed: dict[str, str]
    not_predicted: list[str]


def evaluate(predictions: str | PathLike[str], truth: str | PathLike[str]) -> Evaluation:
    """Score a mask against a label, or a folder of masks against the labels of the same names."""
    predicted, true = _masks(Path(predictions)), _masks(Path(truth))
    if Path(predictions).is_file() and len(true) == 1:
        true = {name: next(iter(true.values())) for name in predicted}
    cases, failed = {}, {}
    for name, case in predicted.items():
        try:
            if name not in true:
                raise InputError(f"{truth} holds no label for {name}. Masks and labels are paired by name.")
            cases[name] = _score(case, true[name])
        except InputError as error:
            failed[name] = str(error)
    mean = {name: mean_scores([scores[name] for scores in cases.values()]) for name in NAMES.values() if cases}
    return Evaluation(cases, mean, failed, sorted(true.keys() - predicted.keys()))


def _masks(path: Path) -> dict[str, Case]:
    if path.is_file():
        return {case_name(path): Case(case_name(path), None, (path,))}
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder. Check the path.")
    cases = find_cases(path)
    # Where no file is named as a label, as in nnU-Net's output, every image is a mask.
    masks = [case for case in cases if case.labels] or [Case(c.name, None, (c.scan,)) for c in cases if c.scan]
    if not masks:
        raise UsageError(f"{path} holds no mask. Give a folder of images, such as .nii.gz.")
    return {case.name: case for case in masks}


def _score(predicted: Case, true: Case) -> ClassScores:
    assert predicted.label
    assert true.label
    prediction, truth = read_label(predicted.label), read_label(true.label)
    for volume in (prediction, truth):
        if (highest := np.max(volume.voxels)) > max(VALUES.values()):
            raise InputError(f"{volume.path} holds the value {highest}. Tissue masks hold only 0 and {VALUES}.")
    voxels = on_grid_of(prediction, truth)
    return {
        NAMES[name]: all_scores(voxels == value, truth.voxels == value, truth.spacing.tolist(), truth.voxel_ml)
        for name, value in VALUES.items()
    }
