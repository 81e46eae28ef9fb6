"""How well one mask matches another. Every score in the project comes from here.

The rule for empty masks, so that no mean meets a NaN:

- both empty: a perfect score;
- one empty: Dice 0, and HD95 the diagonal of the image;
- any other ratio of nothing, such as the precision of an empty prediction: 0.
"""

import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from monai.metrics import compute_confusion_matrix_metric, compute_hausdorff_distance
from scipy import ndimage

RATIOS = {"dice": "f1 score", "sensitivity": "sensitivity", "specificity": "specificity", "precision": "precision"}


def overlap_scores(prediction: np.ndarray, truth: np.ndarray, *, voxels: int | None = None) -> dict[str, float]:
    """Dice, sensitivity, specificity, precision and MAE (the share of wrong voxels) of two boolean masks.

    `voxels` is the size of the whole image, where the masks leave out parts in which both are false.
    """
    voxels = voxels or truth.size
    hits, predicted, true = (np.count_nonzero(mask) for mask in (prediction & truth, prediction, truth))
    wrong = predicted + true - 2 * hits
    matrix = torch.tensor([[hits, predicted - hits, voxels - hits - wrong, true - hits]], dtype=torch.float64)
    ratios = {name: compute_confusion_matrix_metric(monai_name, matrix) for name, monai_name in RATIOS.items()}
    return {name: r.nan_to_num(float(wrong == 0)).item() for name, r in ratios.items()} | {"mae": float(wrong / voxels)}


def hd95(prediction: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> float:
    """The 95th-percentile Hausdorff distance between two boolean masks, in mm."""
    if not (prediction.any() and truth.any()):
        return math.hypot(*np.multiply(truth.shape, spacing)) if prediction.any() or truth.any() else 0.0
    box = ndimage.find_objects((prediction | truth).view(np.uint8))[0]
    pair = [torch.from_numpy(mask[box].copy())[None, None] for mask in (prediction, truth)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # MONAI warns of its own call
        return compute_hausdorff_distance(
            pair[0], pair[1], include_background=True, percentile=95, spacing=list(spacing)
        ).item()


def all_scores(
    prediction: np.ndarray, truth: np.ndarray, spacing: Sequence[float], voxel_ml: float
) -> dict[str, float]:
    """The overlap scores, HD95, and the predicted volume less the true one."""
    error = float((np.count_nonzero(prediction) - np.count_nonzero(truth)) * voxel_ml)
    return overlap_scores(prediction, truth) | {"hd95_mm": hd95(prediction, truth, spacing), "volume_error_ml": error}


def mean_scores(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over those that have it."""
    names = dict.fromkeys(name for each in scores for name in each)
    return {name: float(np.mean([each[name] for each in scores if name in each])) for name in names}
