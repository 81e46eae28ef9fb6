"""`run_federation`: check everything, then train."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpipeline.datasets.inspection import require_sound
from fedpipeline.datasets.subjects import Subject
from fedpipeline.federation.progress import Progress
from fedpipeline.machine import usable_threads
from fedpipeline.runs.local_sites import LocalExperiment
from fedpipeline.runs.plan import Plan, make_plan
from fedpipeline.simulation.hospitals import simulate_hospital
from fedpipeline.storage import AnyPath


@dataclass(frozen=True)
class Run:
    """A finished run's folder, and the content of its `metrics.json`."""

    path: Path
    metrics: dict[str, Any]


def run_federation(
    file: AnyPath | None = None,
    *,
    sites: Mapping[str, AnyPath] | None = None,
    task: str | None = None,
    preset: str | None = None,
    rounds: int | None = None,
    patience: int | None = None,
    seed: int | None = None,
    start_from: AnyPath | None = None,
    compare: bool | None = None,
    threads: int | None = None,
    out: AnyPath | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Train across sites on this machine, or resume the same run in `out`. With no sites, run the demo.

    Args:
        file: a federation file. `task` to `compare` take precedence over its keys of the same names.
        sites: each site's folder, by name, added to those of the file.
        start_from: a finished run, or "shipped", to fine-tune instead of training from random weights.
        threads: CPU cores to use. The default is all.
        out: the run folder. The default is a new one under `runs/`.
        overwrite: replace the run that `out` holds.
        progress: told of each step and round. By default nothing is printed.
    """
    progress, threads = progress or Progress(), usable_threads(threads)
    arguments = {
        "task": task,
        "preset": preset,
        "rounds": rounds,
        "patience": patience,
        "seed": seed,
        "compare": compare,
        "start_from": start_from if start_from in (None, "shipped") else Path(start_from or "").resolve(),
    }
    folders = {name: Path(folder) for name, folder in (sites or {}).items()}
    plan = make_plan(Path(file) if file else None, folders, arguments, Path(out) if out else None)
    plan.folder.require_usable(plan.settings, overwrite=overwrite)
    ready = None if plan.demo else prepare(plan, threads, progress)
    with plan.folder.claimed(plan.settings, overwrite=overwrite), quiet_libraries():
        if plan.demo:
            progress.note("No sites are given, so three simulated hospitals are made for a demo.")
            for name, site in plan.settings.sites.items():
                assert site.path
                simulate_hospital(name, site.path, plan.settings.task)
        experiment, _subjects_in_use = ready or prepare(plan, threads, progress)
        return Run(plan.folder.path, experiment.run())


def prepare(plan: Plan, threads: int, progress: Progress) -> tuple[LocalExperiment, list[Subject]]:
    """Read and check all that the run needs, and write nothing."""
    cohorts = plan.cohorts()
    experiment = LocalExperiment(plan.recipe, plan.folder, cohorts, threads=threads, progress=progress)
    notes, subjects = require_sound(cohorts, plan.recipe.task, threads=threads)
    for note in notes:
        progress.note(note)
    if isinstance(plan.settings.start_from, Path):
        progress.note("Scores mean little for validation subjects that `start_from` was trained on.")
    if plan.settings.secure_aggregation:
        progress.note("On one machine no weights travel, so `secure_aggregation` only sets the plain mean.")
    return experiment, subjects


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """MONAI and NVFLARE log each call. MONAI also warns of configs from a server; these are the installed ones."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "executing the bundle config")
            yield
    finally:
        logging.disable(before)
