"""The run folders of a server and of a site, which know whose run they hold and who has its result."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path

from fedpipeline.errors import UsageError
from fedpipeline.runs.run_files import checkpoint_files
from fedpipeline.runs.run_folder import RunFolder
from fedpipeline.runs.settings import Role, Settings
from fedpipeline.storage import write_text


@dataclass(frozen=True)
class ServerFolder(RunFolder):
    """Sites may come and go between two calls, and a finished run is served until each has the result."""

    authority: str
    may_change = RunFolder.may_change | {"sites"}

    def identifier(self) -> str:
        """By this a site knows that its checkpoints belong to this run, and the server that the run is its own."""
        if not (path := self.checkpoints / "run.txt").exists():
            write_text(path, f"{self.authority}.{uuid.uuid4().hex}")
        return path.read_text()

    def obstacle(self, settings: Settings, *, overwrite: bool = False) -> str | None:
        known = self.checkpoints / "run.txt"
        ours = known.exists() and known.read_text().startswith(f"{self.authority}.")
        if not (ours or overwrite) and (known.exists() or self.metrics()):
            return "holds a run of another federation. Choose another --out, or replace it with --overwrite."
        return super().obstacle(settings, overwrite=overwrite)

    @property
    def collected(self) -> list[str]:
        """The sites that have the result, or are no longer to get it."""
        path = self.checkpoints / "collected.json"
        return list(json.loads(path.read_bytes())) if path.exists() else []

    def collect(self, *sites: str) -> None:
        write_text(self.checkpoints / "collected.json", json.dumps(sorted({*self.collected, *sites})))

    def is_over(self) -> bool:
        return super().is_over() and set(self.metrics()["sites"]) <= set(self.collected)


class SiteFolder(RunFolder):
    """The server chooses the schedule, and its identifier says whether a run is still the same."""

    may_change = RunFolder.may_change | set(Settings.marked(Role.SITES))

    @property
    def unheard(self) -> Path:
        """While this file is there, the server may still wait for this site, so a finished run may be joined again."""
        return self.checkpoints / "unheard"

    def is_over(self) -> bool:
        return super().is_over() and not self.unheard.exists()

    def bind(self, run: str, settings: Settings) -> None:
        known = self.checkpoints / "run.txt"
        begun = any(map(Path.exists, checkpoint_files(self.checkpoints)))
        if begun and not (known.exists() and known.read_text() == run):
            raise UsageError(f"{self.path} holds a part of another run. Choose another --out, or give --overwrite.")
        write_text(known, run)
        self.write_settings(settings)
