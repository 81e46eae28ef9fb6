"""What the papers' experiments share: their options, and federations that run side by side and resume."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Self

import torch

from benchmarks.page import publish
from fedpipeline.datasets.subjects import Subject
from fedpipeline.federation.progress import Progress
from fedpipeline.machine import usable_threads
from fedpipeline.parallel import abandoning
from fedpipeline.runs.federation_spec import FederationSpec
from fedpipeline.runs.local_sites import LocalSites
from fedpipeline.runs.quiet import quiet_libraries
from fedpipeline.runs.run_folder import RunFolder, folder_for
from fedpipeline.runs.runner import prepare
from fedpipeline.runs.settings_file import read_file
from fedpipeline.storage import write_text

Job = Callable[[Path], Any]  # it gets a run folder, and returns what JSON can hold
_read_before: set[Subject] = set()  # held, so that a worker's next run need not read them again


def options(description: str | None, *, rounds: int, seeds: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if seeds:
        parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    else:
        parser.add_argument("dataset", help="as data_prep/stroke.py names it")
        parser.add_argument("--folds", nargs="+", type=int, choices=[1, 2, 3], default=[1, 2, 3])
    parser.add_argument("download", type=Path)
    parser.add_argument("out", type=Path, help="repeat the command with the same folder to resume")
    parser.add_argument("--preset", choices=["compact", "paper"], default="compact")
    parser.add_argument("--rounds", type=int, help=f"the default is {rounds}, or for `paper` the published schedule")
    parser.add_argument("--steps", type=int, help="of an epoch, to try a command out")
    parser.add_argument("--threads", type=int, help="runs at a time, on a core each; the default is all cores")
    parser.add_argument("--page", type=Path, help="also write the tables into this page, such as docs/results.md")
    parser.set_defaults(compact_rounds=rounds)
    return parser


@dataclass(frozen=True)
class Study:
    """`schedule` holds the settings that all of its federations share. Each schedule has its own `folder`."""

    out: Path
    schedule: Mapping[str, Any]
    threads: int
    page: Path | None

    @classmethod
    def of(cls, given: argparse.Namespace) -> Self:
        rounds = given.rounds or (given.compact_rounds if given.preset == "compact" else None)
        schedule = {"preset": given.preset, "rounds": rounds, "steps": given.steps}
        chosen = {key: value for key, value in schedule.items() if value}
        return cls(given.out.resolve(), chosen, usable_threads(given.threads), given.page)

    @property
    def folder(self) -> Path:
        return self.out / "-".join(
            f"{value}-steps" if key == "steps" else str(value) for key, value in self.schedule.items()
        )

    def settings(self, file: Path, **changes: Any) -> dict[str, Any]:
        return read_file(file) | {"validate_every": 0, **self.schedule, **changes}

    def run_folder(self, key: tuple[object, ...]) -> Path:
        return self.folder / "-".join(map(str, key))

    def results[Key: tuple[object, ...]](self, jobs: Mapping[Key, Job]) -> dict[Key, Any]:
        """Do the jobs that have no stored result yet."""
        workers = ProcessPoolExecutor(self.threads, get_context("spawn"), torch.set_num_threads, (1,))
        with abandoning(workers) as pool:
            futures = {key: pool.submit(_done_once, job, self.run_folder(key)) for key, job in jobs.items()}
            return {key: future.result() for key, future in futures.items()}

    def show(self, name: str, text: str) -> None:
        print(text, flush=True)
        if self.page:
            publish(self.page, name, text)


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        write_text(path, json.dumps(compute(), indent=1))
        print(f"Wrote {path}", file=sys.stderr, flush=True)
    return json.loads(path.read_bytes())


def _done_once(job: Job, run: Path) -> Any:
    return remembered(run / "result.json", lambda: job(run))


def federation_file(settings: Mapping[str, Any], run: Path) -> Path:
    write_text(file := run.with_name(f"{run.name}.yaml"), json.dumps(settings, default=str, indent=1))
    return file


@contextmanager
def experiment(
    settings: Mapping[str, Any], run: Path, overrides: Mapping[str, Mapping[str, Any]] | None = None
) -> Iterator[LocalSites]:
    """A federation that is ready to train or resume, with `overrides` of each bundle's `train.json`."""
    spec = FederationSpec.read(federation_file(settings, run), {}, {})
    folder, _ = folder_for(RunFolder, run, "", lambda _: spec.settings, overwrite=False)
    ready, inspection = prepare(spec, folder, 1, Progress())
    for name, changes in (overrides or {}).items():
        ready.bundles[name] = ready.bundles[name].having(**changes)
    _read_before.update(inspection.subjects)
    ready.count_subjects()
    with folder.claimed(ready.settings, overwrite=False), quiet_libraries():
        yield ready
