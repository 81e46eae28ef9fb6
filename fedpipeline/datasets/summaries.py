"""What a site says of its training subjects, so that a run can be planned. Over a network it is all that is sent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from fedpipeline.datasets.label_checks import DrawnClass
from fedpipeline.datasets.subjects import Subject
from fedpipeline.tasks import Task
from fedpipeline.tasks.labellings import members_of

MOST_OUTSIDE_BRAIN = 0.05  # the share of a class, as a mean over subjects, that removing the skull may take away

Count = Annotated[int, Field(ge=0, le=10**7)]
Millimetres = Annotated[float, Field(gt=0, le=1000)]
Sides = tuple[Millimetres, Millimetres, Millimetres]  # along R, A and S
DrawnKey = Annotated[str, Field(pattern=r"^[A-Za-z0-9_+]+$")]


class Summary(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ClassSummary(Summary):
    """How many subjects have a class `drawn`, have any of it `present`, and have it on the `left` or `right` alone.

    `ml` holds its least and its greatest volume, to two digits.
    """

    drawn: Count
    present: Count
    left: Count | None = None
    right: Count | None = None
    ml: tuple[Annotated[float, Field(ge=0)], Annotated[float, Field(ge=0)]] | None = None


class GridSummary(Summary):
    """The median voxel size, and the least, median and greatest extent of the brains and of the whole scans."""

    voxel_size: Sides
    brain_extents: tuple[Sides, Sides, Sides]
    scan_extents: tuple[Sides, Sides, Sides]
    labels_outside_brain: bool


class SiteSummary(Summary):
    """It holds only what the task's plan needs. `all_csf` counts the labels whose CSF is more than the ventricles."""

    subjects: Annotated[Count, Field(gt=0)]
    classes: dict[DrawnKey, ClassSummary]
    grid: GridSummary | None = None
    all_csf: Count | None = None


def summarise(subjects: Sequence[Subject], task: Task) -> SiteSummary:
    """The summary of a site's training subjects, of which there is at least one."""
    keys = dict.fromkeys(key for subject in subjects for key in subject.drawn)
    classes = {key: _of_class([each.drawn[key] for each in subjects if key in each.drawn], task) for key in keys}
    grid = _of_grids(subjects) if "voxel_size" in task.planned else None
    all_csf = sum(bool(subject.all_csf) for subject in subjects) if "all_csf" in task.planned else None
    return SiteSummary(subjects=len(subjects), classes=classes, grid=grid, all_csf=all_csf)


def csf_problems(summaries: Mapping[str, SiteSummary], task: Task) -> Iterator[str]:
    """A model with one class of CSF cannot learn both the ventricles alone and all of it."""
    marked = {site: each for site, each in summaries.items() if each.all_csf is not None and "csf" in each.classes}
    everything = [site for site, each in marked.items() if each.all_csf]
    ventricles = [site for site, each in marked.items() if each.classes["csf"].present > (each.all_csf or 0)]
    if everything and ventricles:
        yield (
            f"Labels of {', '.join(everything)} mark all CSF, but labels of {', '.join(ventricles)} mark only the "
            "ventricles. Train with `--start-from shipped`, which takes both."
        )
    elif task.all_csf is not None and (ventricles if task.all_csf else everything):
        kinds = ("only the ventricles", "all CSF")
        yield (
            f"The labels mark {kinds[not task.all_csf]}, but this model's CSF is {kinds[task.all_csf]}. "
            f"To change the model, give `all_csf: {str(not task.all_csf).lower()}`."
        )


def class_problems(summaries: Mapping[str, SiteSummary], task: Task) -> Iterator[str]:
    """A message for each class that the sites' labels, taken together, cannot teach."""
    marked = {key for summary in summaries.values() for key, each in summary.classes.items() if each.present}
    alike: dict[frozenset[str], list[str]] = {}
    for name in task.classes:
        if keys := frozenset(key for key in marked if name in members_of(key)):
            alike.setdefault(keys, []).append(name)
        else:
            yield f"No training label marks any {task.title(name)}. Check the `classes`, and the sites' `labels`."
    for names in alike.values():
        if len(names) > 1:
            yield (
                f"No training label tells {' from '.join(map(task.title, names))}: they are only drawn as one. "
                "Make them one class, or add a site that has drawn them separately."
            )


def class_notes(summaries: Mapping[str, SiteSummary], task: Task) -> Iterator[str]:
    """A message for each site whose labels are taken to say that its subjects have none of a class."""
    for site, summary in summaries.items():
        if absent := [task.title(key) for key, each in summary.classes.items() if not each.present]:
            yield (
                f"{site}: no training label marks any {', '.join(absent)}, so its subjects count as having none. "
                "If the site has not drawn a class, leave it out of the site's `labels`."
            )


def _of_class(drawn: Sequence[DrawnClass], task: Task) -> ClassSummary:
    volumes, sides = [each.ml for each in drawn], [each.side for each in drawn]
    return ClassSummary(
        drawn=len(drawn),
        present=sum(ml > 0 for ml in volumes),
        left=sides.count("left") if "one_sided" in task.planned else None,
        right=sides.count("right") if "one_sided" in task.planned else None,
        ml=(float(f"{min(volumes):.2g}"), float(f"{max(volumes):.2g}")) if "least_ml" in task.planned else None,
    )


def _of_grids(subjects: Sequence[Subject]) -> GridSummary:
    def spread(extents: Sequence[np.ndarray]) -> list[list[float]]:
        return np.percentile(extents, [0, 50, 100], axis=0).round().tolist()

    lost: dict[str, list[float]] = {}
    for subject in (subject for subject in subjects if subject.geometry.extracted):
        for key, each in subject.drawn.items():
            if each.ml:
                lost.setdefault(key, []).append(each.outside)
    geometries = [subject.geometry for subject in subjects]
    return GridSummary.model_validate(
        {
            "voxel_size": np.median([each.spacing for each in geometries], axis=0).round(3).tolist(),
            "brain_extents": spread([each.extent for each in geometries]),
            "scan_extents": spread([each.scan_extent for each in geometries]),
            "labels_outside_brain": any(np.mean(shares) > MOST_OUTSIDE_BRAIN for shares in lost.values()),
        }
    )
