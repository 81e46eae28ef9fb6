"""`run_federation`: check everything, then train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedpipeline.datasets.inspection import Inspection
from fedpipeline.federation.progress import Progress
from fedpipeline.machine import usable_threads
from fedpipeline.runs.course import run_course
from fedpipeline.runs.demo import demo_settings, simulate_sites
from fedpipeline.runs.federation_spec import FederationSpec, given_settings
from fedpipeline.runs.local_sites import LocalSites
from fedpipeline.runs.quiet import quiet_libraries
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.record import RunRecord
from fedpipeline.runs.run_folder import RunFolder, folder_for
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
    channels: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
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
        task: "tissue", "stroke" or "custom". Without a file, the default is tissue or, for other classes, custom.
        channels: the sequences' names. Without a file, stroke's default is dwi, tmax and ttp or, where there is no
            perfusion map, those of dwi and adc that are there.
        classes: the names of what labels mark as 1, 2 and so on. For stroke without perfusion maps, the default is one
            lesion.
        start_from: a finished run, or "shipped", to fine-tune instead of training from random weights.
        threads: CPU cores to use. The default is all.
        out: the run folder. The default is a new one under `runs/`.
        overwrite: replace the run that `out` holds.
        progress: told of each step and round. By default nothing is printed.
    """
    progress, threads = progress or Progress(), usable_threads(threads)
    arguments = {
        "task": task,
        "channels": channels and list(channels),
        "classes": classes and list(classes),
        "preset": preset,
        "rounds": rounds,
        "patience": patience,
        "seed": seed,
        "compare": compare,
        "start_from": start_from if start_from in (None, "shipped") else Path(start_from or "").resolve(),
    }
    if file or sites:
        folders = {name: Path(folder) for name, folder in (sites or {}).items()}
        spec = FederationSpec.read(Path(file) if file else None, folders, arguments)
        folder, settings = folder_for(RunFolder, out, spec.settings.task, lambda _: spec.settings, overwrite)
        local, _in_use = prepare(replace(spec, settings=settings), folder, threads, progress)
        with folder.claimed(local.record.settings, overwrite=overwrite), quiet_libraries():
            run_course(local.record, local)
    else:
        content = given_settings(None, arguments)
        folder, settings = folder_for(RunFolder, out, "demo", lambda path: demo_settings(content, path), overwrite)
        with folder.claimed(settings, overwrite=overwrite), quiet_libraries():
            progress.note("No sites are given, so three simulated hospitals are made for a demo.")
            simulate_sites(settings)
            local, _in_use = prepare(FederationSpec.of(settings), folder, threads, progress)
            folder.write_settings(local.record.settings)
            run_course(local.record, local)
    return Run(folder.path, local.record.metrics)


def prepare(spec: FederationSpec, folder: RunFolder, threads: int, progress: Progress) -> tuple[LocalSites, Inspection]:
    """Read, check and plan the run, and write nothing. No scan is read again while the inspection is held."""
    Recipe(spec.settings)  # it refuses what cannot be run before any scan is read
    spec, inspection = spec.inspected(threads=threads)
    inspection.require_sound()
    sites = LocalSites(RunRecord(Recipe(spec.settings), folder, progress), spec.cohorts, threads=threads)
    for note in inspection.check.notes:
        progress.note(note)
    if isinstance(spec.settings.start_from, Path):
        progress.note("Scores mean little for validation subjects that `start_from` was trained on.")
    if spec.settings.secure_aggregation:
        progress.note("On one machine no weights travel, so `secure_aggregation` only sets the plain mean.")
    return sites, inspection
