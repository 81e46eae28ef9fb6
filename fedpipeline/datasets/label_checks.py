"""What a subject's label shows, and whether that fits its scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedpipeline.datasets.label_fit import displacement, follows_no_edges, is_noise
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import Geometry
from fedpipeline.tasks import Task
from fedpipeline.tasks.classes import Side, is_lesion, mirror_partners, side_of
from fedpipeline.tasks.sequences import DARK_TO_BRIGHT, name_for_users

MOST_OUTSIDE = 0.3  # the share of a label that may lie outside what its scan shows
LEAST_ON_ONE_SIDE = 0.9  # the share of a class that lies on its side, if it has one
LEAST_OFF_MIDLINE = 0.05  # of the width; a thin structure on the midline can lie beside the middle of the box
WHOLE_WIDTH_MM = 110  # a narrower scan may show one hemisphere, and then its middle is not the midline
EXPORT_AGAIN = "Check that it was drawn on this scan, and export it again on the scan's grid, or remove it."


@dataclass(frozen=True)
class DrawnClass:
    """A class, or a group of classes, in one subject's label.

    Args:
        channel: what the conformed label holds for it.
        ml: its volume.
        outside: the share of it that lies outside the brain, or outside all that the scan shows.
        centre: its mean place from left (0) to right (1) in the conformed scan, or None if it has no voxel there.
        side: the side of the conformed scan that it keeps to, if any.
    """

    channel: int
    ml: float
    outside: float = 0.0
    centre: float | None = None
    side: Side | None = None


def drawn_classes(
    truth: np.ndarray, scan: np.ndarray, label: np.ndarray, geometry: Geometry, groups: Sequence[int], task: Task
) -> dict[str, DrawnClass]:
    """Describe each class that is drawn, from the label on its own grid and the conformed `scan` and `label`."""
    counts, cropped = (_counts(each) for each in (truth, geometry.crop(truth)))
    parts, drawn = dict(enumerate(ClassMaps.of_label(label).parts, 1)), {}
    for key, (channel, *_) in task.drawn_in(groups).items():
        ml, kept = float(counts[channel] * geometry.scan_voxel_ml), cropped[channel] / max(counts[channel], 1)
        if not (part := parts.get(channel)):
            drawn[key] = DrawnClass(channel, ml, outside=float(1 - kept) if ml else 0)
            continue
        weights = part.values.sum((1, 2)) / part.values.sum()
        places = (np.arange(part.box[0].start, part.box[0].stop) + 0.5) / len(label)
        centre, on_left = float(weights @ places), weights[places < 0.5].sum()
        side: Side | None = None
        if max(on_left, 1 - on_left) >= LEAST_ON_ONE_SIDE and abs(centre - 0.5) >= LEAST_OFF_MIDLINE:
            side = "left" if centre < 0.5 else "right"
        outside = 1 - kept * np.mean(scan[part.box][part.values] != 0)
        drawn[key] = DrawnClass(channel, ml, float(outside), centre, side)
    return drawn


def label_problem(
    drawn: Mapping[str, DrawnClass], image: np.ndarray, label: np.ndarray, geometry: Geometry, sequence: str, task: Task
) -> str | None:
    """Why a conformed label cannot be that of its conformed image (channel, X, Y, Z), or None."""
    if problem := _sides_problem(drawn, geometry, task) or _extent_problem(drawn, task):
        return problem
    anatomical = not any(is_lesion(key) for key, each in drawn.items() if each.ml)
    if fault := displacement(image, label, geometry, anatomical=anatomical):
        return f"does not fit its scan: it seems to be {fault}. {EXPORT_AGAIN}"
    fills_scan = task.checks.whole_brain or (anatomical and np.count_nonzero(label) > np.count_nonzero(image[0]) / 2)
    if fills_scan and follows_no_edges(image, label, geometry):
        return f"does not fit its scan: its boundaries follow none of the scan's edges. {EXPORT_AGAIN}"
    return _contrast_problem(drawn, image[0], label, sequence, task) if task.checks.whole_brain else None


def noise_problem(truth: np.ndarray, geometry: Geometry) -> str | None:
    """Says if a label is random. It is judged on its own grid, since resampling smooths it."""
    if is_noise(geometry.crop(truth)):
        return f"does not fit its scan: its values are scattered at random. {EXPORT_AGAIN}"
    return None


def _extent_problem(drawn: Mapping[str, DrawnClass], task: Task) -> str | None:
    if not task.checks.whole_brain:
        return None
    for name, each in (task.tissues or task).described.items():
        if each.share[0] and name in drawn and drawn[name].centre is None:
            return f"marks no {each.title}. Check the file and the site's `labels`."
    if sum(each.ml * each.outside for each in drawn.values()) > MOST_OUTSIDE * sum(each.ml for each in drawn.values()):
        return "marks much outside the brain. Check that they belong together."
    return None


def _contrast_problem(
    drawn: Mapping[str, DrawnClass], scan: np.ndarray, label: np.ndarray, sequence: str, task: Task
) -> str | None:
    present = [name for name in DARK_TO_BRIGHT[sequence] if name in drawn and drawn[name].centre is not None]
    found = sorted(present, key=lambda name: np.median(scan[label == drawn[name].channel]))
    if found != present:
        shown = name_for_users(sequence)
        return (
            f"does not fit a {shown}: from dark to bright it marks {', '.join(map(task.title, found))}. "
            f"Check that the scan is a {shown}, and give swapped values in a `dseg.tsv` or under the site's `labels`."
        )
    return None


def _sides_problem(drawn: Mapping[str, DrawnClass], geometry: Geometry, task: Task) -> str | None:
    partners = mirror_partners(task.classes)
    for name in (name for name in task.classes if name in drawn and side_of(name)):
        own, partner = drawn[name], drawn.get(partners.get(name, ""))
        if own.centre is not None and partner and partner.centre is not None:
            wrong = (own.centre < partner.centre) != (side_of(name) == "left")
        else:
            wrong = geometry.extent[0] >= WHOLE_WIDTH_MM and own.side not in (None, side_of(name))
        if wrong:
            return (
                f"marks {task.title(name)} on the patient's other side. Check the site's `labels` for swapped values, "
                "and the orientation in the scan's header."
            )
    return None


def _counts(label: np.ndarray) -> np.ndarray:
    """The number of voxels of each value but 0."""
    flat = label.ravel("K")
    return np.bincount(flat[flat > 0], minlength=256)
