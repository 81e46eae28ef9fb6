"""From a file and arguments to settled settings, a run folder and each site's subjects. It writes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedpipeline.datasets.cohort import Cohort, find_cohort
from fedpipeline.errors import UsageError
from fedpipeline.runs.recipe import Recipe, task_of
from fedpipeline.runs.run_folder import RunFolder
from fedpipeline.runs.settings import Settings, checked
from fedpipeline.runs.settings_file import read_file, with_inherited
from fedpipeline.simulation.hospitals import HOSPITALS, subject_names
from fedpipeline.storage import run_paths

DEMO_DEFAULTS = {"rounds": 16, "validate_every": 0, "adapt_rounds": 0}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    folder: RunFolder
    demo: bool
    found: dict[str, Cohort] | None = None  # the demo's sites do not exist yet

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(self.settings)

    def cohorts(self) -> dict[str, Cohort]:
        return self.found or cohorts_of(self.settings)


def make_plan(file: Path | None, sites: Mapping[str, Path], arguments: Mapping[str, Any], out: Path | None) -> Plan:
    """`arguments` and `sites` take precedence over the file. With no file and no sites, plan the demo.

    Without `out`, the folder is the first under `runs/` that is free, or holds this run unfinished.
    """
    content = (read_file(file) if file else {}) | {key: value for key, value in arguments.items() if value is not None}
    content = with_inherited(content)
    source = file or "settings"
    if demo := not file and not sites:
        plans = (
            Plan(checked(DEMO_DEFAULTS | content | _demo_sites(f, content.get("task")), source), RunFolder(f), demo)
            for f in run_paths(out, "demo")
        )
    else:
        settings = checked(_with_sites(content, sites, source), source)
        settings.require_enough_sites()
        settings = with_splits(settings, found := cohorts_of(settings))
        plans = (Plan(settings, RunFolder(f), demo, found) for f in run_paths(out, settings.task))
    return next(plan for plan in plans if out or not plan.folder.obstacle(plan.settings))


def _with_sites(content: dict[str, Any], sites: Mapping[str, Path], source: object) -> dict[str, Any]:
    if not sites:
        return content
    listed = content.get("sites") or {}
    if not isinstance(listed, dict) or not all(isinstance(listed.get(name) or {}, dict) for name in sites):
        raise UsageError(f"{source}: `sites` must hold lines of the form `name: folder`.")
    return content | {
        "sites": listed | {n: (listed.get(n) or {}) | {"path": p.expanduser().resolve()} for n, p in sites.items()}
    }


def _demo_sites(run: Path, task: str | None) -> dict[str, Any]:
    names = {hospital: subject_names(hospital, task or "tissue") for hospital in HOSPITALS}
    return {
        "sites": {
            h: {"path": (run / "simulated" / (task or "tissue") / h).resolve(), "train": n[:-1], "validate": n[-1:]}
            for h, n in names.items()
        }
    }


def cohorts_of(settings: Settings) -> dict[str, Cohort]:
    task, cohorts = task_of(settings), {}
    for name, site in settings.sites.items():
        if site.path is None:
            raise UsageError(f"`sites.{name}.path` is missing. Give the site's folder.")
        cohorts[name] = find_cohort(site.path, task, train=site.train, validate=site.validation, values=site.labels)
    return cohorts


def with_splits(settings: Settings, cohorts: Mapping[str, Cohort]) -> Settings:
    """Name every subject, so that the stored settings say exactly what was trained on."""
    sites = {
        name: settings.sites[name].model_copy(
            update={"train": [r["name"] for r in cohort.train], "validation": [r["name"] for r in cohort.validate]}
        )
        for name, cohort in cohorts.items()
    }
    return settings.model_copy(update={"sites": sites})
