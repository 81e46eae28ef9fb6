"""The run folder: whose it is, and what is stored in it."""

import json
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock, Timeout

from fedpipeline import __version__
from fedpipeline.errors import UsageError
from fedpipeline.federation.rounds import RoundRecord
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.runs.defaults import checked
from fedpipeline.runs.run_files import NETWORK_FILES, checkpoint_files, model_files, remove_drafts, remove_files
from fedpipeline.runs.settings import Role, Settings
from fedpipeline.runs.settings_file import read_file
from fedpipeline.storage import AnyPath, choose_run_folder, naming_full_disk, write_text
from fedpipeline.tasks import DEFAULT_TASK, TASKS
from fedpipeline.training.weights import read_tensors, write_tensors

FORMAT = 1
LIBRARIES = ("monai", "torch", "pytorch-ignite", "numpy", "nibabel", "onnxruntime")
RESUMING = "Without --overwrite, the run goes on from its last whole round."


@dataclass(frozen=True)
class RunFolder:
    path: Path
    may_change: ClassVar[Set[str]] = frozenset(Settings.marked(Role.MAY_CHANGE))

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def obstacle(self, settings: Settings, *, overwrite: bool = False) -> str | None:
        """Why a run with these settings may neither start nor resume here, or None."""
        file = self.path / "federation.yaml"
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.glob("[!.]*"))):
            return None
        if not (file.is_file() and "versions" in read_file(file)):
            return "is neither a run nor an empty folder. Choose another --out."
        starts = settings.start_from, *(site.start_from for site in settings.sites.values())
        if any(self.path.resolve() in (each, each.parent.parent) for each in starts if isinstance(each, Path)):
            return "holds the model that a site starts from. Choose another --out."
        if overwrite:
            return self._users_file_in_the_way(settings)
        fix = "Choose another --out, or replace it with --overwrite."
        if self.is_over():
            return f"holds a finished run. {fix}"
        stored, settings = checked(read_file(file), file), self.resuming(settings)
        if changed := [key for key, value in settings if key not in self.may_change and value != getattr(stored, key)]:
            return f"holds an unfinished run with other {' and '.join(changed)}. {fix}"
        return None

    def resuming(self, settings: Settings) -> Settings:
        """The settings with what the run here has planned, or its release implied, where they are silent."""
        if not (file := self.path / "federation.yaml").is_file():
            return settings
        stored = checked(read_file(file), file)
        silent = [*settings.unplanned, *(["quantitative"] if settings.quantitative is None else [])]
        if (stored.start_from, settings.start_from) == ("shipped", "shipped") and stored.task != settings.task:
            silent += ["task", "all_csf"]  # it began when other weights were shipped
        return settings.model_copy(update={name: getattr(stored, name) for name in silent})

    def is_over(self) -> bool:
        return bool(self.metrics().get("finished"))

    def metrics(self) -> dict[str, Any]:
        path = self.path / "metrics.json"
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}

    def require_usable(self, settings: Settings, *, overwrite: bool) -> None:
        if obstacle := self.obstacle(settings, overwrite=overwrite):
            raise UsageError(f"{self.path} {obstacle}")

    @contextmanager
    def claimed(self, settings: Settings, *, overwrite: bool) -> Iterator[None]:
        """Hold the folder for this process, and store the settings in it."""
        with ExitStack() as held:
            with naming_full_disk(self.path):
                held.enter_context(self._lock())
                self.require_usable(settings, overwrite=overwrite)
                remove_drafts([*(files := self._own_files()), self.path / "federation.yaml"])
                if overwrite:
                    remove_files(files, self.path)
                self.write_settings(settings)
            with naming_full_disk(self.path, RESUMING):
                self.checkpoints.mkdir(exist_ok=True)
                yield

    def write_settings(self, settings: Settings) -> None:
        versions = {"fedpipeline": __version__} | {name: version(name) for name in LIBRARIES}
        write_text(self.path / "federation.yaml", settings.model_copy(update={"versions": versions}).as_yaml())

    def load(self, arm: str) -> tuple[State, list[RoundRecord]] | None:
        """The last whole round of the federation, or of one of the runs that it is compared with."""
        if not (path := self.checkpoints / f"{arm}.pt").exists():
            return None
        stored = read_tensors(path)
        return State(**stored["state"]), json.loads(stored["history"])

    def save(self, arm: str, state: State, history: list[RoundRecord]) -> None:
        write_tensors(
            self.checkpoints / f"{arm}.pt", {"format": FORMAT, "state": vars(state), "history": json.dumps(history)}
        )

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        write_text(self.path / "metrics.json", json.dumps({"format": FORMAT, **metrics}, indent=1) + "\n")

    def _lock(self) -> AbstractContextManager[object]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise UsageError(f"{self.path} is in use by another run. Wait for it, or choose another --out.") from error

    def _own_files(self) -> list[Path]:
        """All that the run here may have written, but for its settings.

        The metrics come first, so that a kill while they are removed leaves nothing that looks finished.
        """
        if not (file := self.path / "federation.yaml").is_file():
            return []
        stored = read_file(file)  # unchecked, since settings that no longer pass must not block --overwrite
        task = TASKS.get(str(stored.get("task")), DEFAULT_TASK)
        adapted = (self.checkpoints / "adapted.pt").exists()
        with suppress(ValueError):  # damaged metrics must not block it either
            adapted = adapted or "adapted_models" in self.metrics()
        sites = map(str, stored.get("sites") or ()) if adapted else ()
        return [
            self.path / "metrics.json",
            self.path / "report.html",
            *model_files(self.path, task.bundles, sites),
            *checkpoint_files(self.checkpoints),
            *(self.checkpoints / name for name in NETWORK_FILES),
        ]

    def _users_file_in_the_way(self, settings: Settings) -> str | None:
        """A run of another task, or with other sites, writes where the one that it replaces did not."""
        own, sites = set(self._own_files()), settings.sites if settings.rounds_to_adapt else ()
        for path in model_files(self.path, TASKS[settings.task].bundles, sites):
            if path not in own and path.exists(follow_symlinks=False):
                return f"holds {path}, which its run did not write. The new run would replace it, so move it first."
        return None


def folder_for[Folder: RunFolder](
    kind: Callable[[Path], Folder],
    out: AnyPath | None,
    name: str,
    settings_at: Callable[[Path], Settings],
    overwrite: bool,
) -> tuple[Folder, Settings]:
    """A run's folder, and the settings that it starts or resumes with there.

    Without `out`, the folder is the first under `runs/` that is free, or holds this run unfinished.
    """
    folder = kind(choose_run_folder(out, name, lambda path: not kind(path).obstacle(settings_at(path))))
    folder.require_usable(settings := settings_at(folder.path), overwrite=overwrite)
    return folder, settings if overwrite else folder.resuming(settings)
