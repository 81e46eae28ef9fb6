"""From a file and arguments to a federation's settings and subjects. Training and `check` both start here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from fedpipeline.datasets.cohort import Cohort, find_cohort
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.datasets.inspection import Inspection, inspect
from fedpipeline.datasets.planning import plan
from fedpipeline.errors import UsageError
from fedpipeline.runs.defaults import as_fixed_classes, checked
from fedpipeline.runs.settings import Settings, has_room_for
from fedpipeline.runs.settings_file import read_file, with_inherited
from fedpipeline.tasks import CUSTOM, DEFAULT_TASK, TASKS
from fedpipeline.tasks.sequences import kind_of


@dataclass(frozen=True)
class FederationSpec:
    """Settings that name every subject, and each site's cohort. Nothing here writes a file or imports MONAI."""

    settings: Settings
    cohorts: dict[str, Cohort]

    @classmethod
    def read(cls, file: Path | None, sites: Mapping[str, Path], arguments: Mapping[str, Any]) -> Self:
        """`sites` and `arguments` take precedence over the file."""
        source, content = file or "settings", given_settings(file, arguments)
        if not file:
            content = _with_found_channels(content, list(sites.values()))
        settings = checked(_with_sites(content, sites, source), source)
        settings.require_enough_sites()
        return cls.of(settings)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Find each site's subjects, and name them in the settings, which then say exactly what was trained on."""
        task, cohorts, sites = settings.model_task(), {}, {}
        for name, site in settings.sites.items():
            if site.path is None:
                raise UsageError(f"`sites.{name}.path` is missing. Give the site's folder.")
            cohort = find_cohort(site.path, task, train=site.train, validate=site.validation, values=site.labels)
            train, validate = ([record["name"] for record in each] for each in (cohort.train, cohort.validate))
            cohorts[name], sites[name] = cohort, site.model_copy(update={"train": train, "validation": validate})
        return cls(settings.model_copy(update={"sites": sites}), cohorts)

    def inspected(self, *, everything: bool = False, threads: int | None = None) -> tuple[Self, Inspection]:
        """Read and check the cases and, if they have no problem, plan the settings that follow from them."""
        # Trained weights know every class already, so fine-tuning may teach only some.
        all_classes = not self.settings.start_from
        inspect_as = partial(inspect, self.cohorts, everything=everything, all_classes=all_classes, threads=threads)
        inspection = inspect_as(self.settings.model_task())
        if inspection.check.problems or not self.settings.unplanned:
            return self, inspection
        settings = self.settings.with_plan(plan(inspection.summaries, self.settings.model_task()))
        task = settings.model_task()
        if not all(subject.is_conformed_for(task) for subject in inspection.subjects):
            inspection = inspect_as(task)
        inspection.check.notes.extend(plan_notes(settings))
        return replace(self, settings=settings), inspection


def given_settings(file: Path | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What the user gave, over what `start_from` says of its model. Arguments that are None were not given.

    Without a file and a task, channels or classes that the default task has no room for make a custom one.
    """
    content = read_file(file) if file else {}
    if arguments.get("start_from") not in (None, content.get("start_from")):
        content.pop("versions", None)  # with another start, a run's record describes a new run
    content = with_inherited(content | {key: value for key, value in arguments.items() if value is not None})
    if file or "task" in content:
        return content
    classes = as_fixed_classes(content.get("classes", DEFAULT_TASK.classes), DEFAULT_TASK)
    channels = content.get("channels", DEFAULT_TASK.channels)
    same_sequences = [*map(kind_of, channels)] == [*map(kind_of, DEFAULT_TASK.channels)]
    return (
        content if same_sequences and has_room_for(DEFAULT_TASK, channels, classes) else content | {"task": CUSTOM.name}
    )


def plan_notes(settings: Settings) -> list[str]:
    """What a user should know of the planned settings."""
    notes = []
    if settings.voxel_size:
        notes.append(
            f"The plan: voxels of {' × '.join(f'{mm:g}' for mm in settings.voxel_size)} mm, "
            f"{'any skull removed' if settings.remove_skull else 'no skull removed'}, "
            f"patches of {settings.patch} pixels ({', '.join(settings.planes or ())}), and {settings.rounds} rounds."
        )
    if settings.one_sided:
        notes.append(f"No scan is mirrored, since these keep to one side: {', '.join(settings.one_sided)}.")
    return notes


def _with_sites(content: dict[str, Any], sites: Mapping[str, Path], source: object) -> dict[str, Any]:
    if not sites:
        return content
    listed = content.get("sites") or {}
    if not isinstance(listed, dict) or not all(isinstance(listed.get(name) or {}, dict) for name in sites):
        raise UsageError(f"{source}: `sites` must hold lines of the form `name: folder`.")
    return content | {
        "sites": listed | {n: (listed.get(n) or {}) | {"path": p.expanduser().resolve()} for n, p in sites.items()}
    }


def _with_found_channels(content: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    """Take the task's `fallback` where the folders hold some of its channels, and none of the other usual ones."""
    task = TASKS.get(content.get("task", ""))
    if not task or not task.fallback:
        return content
    channels, classes = task.fallback
    if "channels" in content:
        found = set(content["channels"])
    else:
        either = replace(task, channels=dict.fromkeys([*task.channels, *channels]))
        found = {role for folder in folders for case in find_cases(folder, either) for role in case.files}
    if found & (task.channels.keys() - set(channels)) or not (present := [name for name in channels if name in found]):
        return content
    return {"channels": present, "classes": list(classes)} | content
