"""Whether a mask can be believed."""

import numpy as np

from fedpipeline.preprocessing.conform import Geometry
from fedpipeline.preprocessing.scan_checks import t1_doubt
from fedpipeline.tasks import Task, title

TISSUE_SHARE = {"gm": (0.25, 0.8), "wm": (0.15, 0.6)}  # of the brain
MOST_LESION = 0.95  # of the brain; a newborn's injury can take most of it
LEAST_CONFIDENCE = {"tissue": 0.75, "stroke": 0.55}  # the winning class's probability, as a mean over the brain


def doubt(image: np.ndarray, geometry: Geometry, probabilities: np.ndarray, task: Task) -> str | None:
    """Why these probabilities of a conformed image should not be believed, or None."""
    if task.name == "tissue" and (why := t1_doubt(image, geometry)):
        return why
    brain = image[0, ::2, ::2] != 0
    sample = np.stack([each[::2, ::2][brain] for each in probabilities])
    shares = np.bincount(sample.argmax(0), minlength=len(sample)) / sample.shape[1]
    if task.name == "stroke" and shares[1:].sum() > MOST_LESION:
        return f"the lesion fills {shares[1:].sum():.0%} of the brain. Check the sequences and their units."
    for name, share in zip(task.classes, shares[1:], strict=True):
        least, most = TISSUE_SHARE.get(name, (0, 1)) if task.name == "tissue" else (0, 1)
        if not least <= share <= most:
            return f"{title(name)} fills {share:.0%} of the brain, not {least:.0%} to {most:.0%}. Check the sequence."
    if not (confidence := sample.max(0).mean()) >= LEAST_CONFIDENCE[task.name]:
        return (
            f"the model's confidence is {confidence:.2f}, under {LEAST_CONFIDENCE[task.name]}. "
            "The scan is unlike those that it knows, or it needs more training."
        )
    return None
