"""The quality check: whether a mask can be believed."""

import numpy as np

from fedpipeline.inference.tissue_checks import Signs, tissue_problem
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import Geometry
from fedpipeline.preprocessing.scan_checks import brain_problem, field_of_view_problem
from fedpipeline.tasks import Task

SAMPLE = 100_000  # about as many voxels of the conformed grid give the shares and the confidence


def quality_problem(
    image: np.ndarray, geometry: Geometry, probabilities: ClassMaps, sequence: str, task: Task
) -> str | None:
    """Why these probabilities of a conformed image should not be believed, or None."""
    if task.checks.whole_brain and (problem := brain_problem(image, geometry, task)):
        return problem
    if task.unlearned:
        return (
            f"this model did not learn {', '.join(map(task.title, task.unlearned))}. "
            "Check those labels, and train it again with more of them or with more rounds."
        )
    step = max(round((image[0].size / SAMPLE) ** (1 / 3)), 1)
    voxels = step * np.array(np.nonzero(image[0, ::step, ::step, ::step]))
    sample = probabilities.at(voxels)
    if task.tissues:
        if problem := tissue_problem(Signs.of(image[0], voxels, sample, task), sequence):
            return problem
        sample = (np.arange(1 + len(task.tissues.classes))[:, None] == task.tissue_channels) @ sample
    return (
        field_of_view_problem(geometry, task)
        or _share_problem(sample, task.tissues or task)
        or _volume_problem(probabilities, geometry, task)
        or _confidence_problem(sample, task)
    )


def _share_problem(sample: np.ndarray, task: Task) -> str | None:
    shares = np.bincount(sample.argmax(0), minlength=len(sample))[1:] / max(sample.shape[1], 1)
    if round(shares.sum(), 6) > task.checks.most_labelled:
        return f"the mask fills {shares.sum():.0%} of the brain. Check the sequences and their units."
    for each, share in zip(task.described.values(), shares, strict=True):
        least, most = each.share
        if not least <= share <= most:
            return f"{each.title} fills {share:.0%} of the brain, not {least:.0%} to {most:.0%}. Look at an overlay."
    return None


def _volume_problem(probabilities: ClassMaps, geometry: Geometry, task: Task) -> str | None:
    for each, part in zip(task.described.values(), probabilities.parts, strict=True):
        if least_ml := task.least_ml.get(each.name):
            ml = float(part.values.sum()) * geometry.voxel_ml if part else 0
            if ml < least_ml:
                return (
                    f"{each.title} measures about {ml:.2g} mL, far less than in any training subject. "
                    "Check the sequence, and that the scan shows it."
                )
    return None


def _confidence_problem(sample: np.ndarray, task: Task) -> str | None:
    if (confidence := sample.max(0).mean() if sample.size else 0) >= task.checks.least_confidence:
        return None
    return (
        f"the model's confidence is {confidence:.2f}, under {task.checks.least_confidence}. "
        "The scan is unlike those that it knows, or it needs more training."
    )
