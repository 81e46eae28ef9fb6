"""Volumes, and the table that lists them."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedpipeline.errors import UsageError
from fedpipeline.storage import locked, write_text
from fedpipeline.tasks import TISSUES, Task, title

WHOLE_BRAIN = "whole_brain"
MISMATCH = "mismatch_ratio"


def measure(mask: np.ndarray, task: Task, voxel_ml: float) -> dict[str, float]:
    """mL per class; for all three tissues, their sum; and for a core, the whole lesion's volume over its own."""
    volumes = {name: int(np.count_nonzero(mask == value)) * voxel_ml for name, value in task.values.items()}
    if task.name == "tissue" and volumes.keys() == TISSUES.keys():
        volumes[WHOLE_BRAIN] = sum(volumes.values())
    if "penumbra" in volumes and volumes.get("core"):
        volumes[MISMATCH] = (volumes["penumbra"] + volumes["core"]) / volumes["core"]
    return volumes


def in_words(volumes: Mapping[str, float]) -> str:
    return ", ".join(f"{title(key)} {value:.1f}{' mL' * (key != MISMATCH)}" for key, value in volumes.items())


class VolumeTable:
    """A `volumes.csv`. Rows of other cases, from earlier calls, are kept."""

    def __init__(self, path: Path, task: Task) -> None:
        self.path = path
        self.keys = [*TISSUES, WHOLE_BRAIN] if task.name == "tissue" else list(task.classes)
        self.keys += [MISMATCH] * ({"penumbra", "core"} <= set(self.keys))
        self.header = [
            "case",
            *(title(k).lower().replace(" ", "_") + "_ml" * (k != MISMATCH) for k in self.keys),
            "quality",
        ]
        self._rows()

    def put(self, case: str, volumes: Mapping[str, float], quality: str) -> None:
        cells = [f"{volumes[key]:.2f}" if key in volumes else "" for key in self.keys]
        with locked(self.path.parent):  # another call may be filling the same folder
            rows = self._rows() | {_as_text(case): [_as_text(case), *cells, _as_text(quality)]}
            text = io.StringIO()
            csv.writer(text).writerows([self.header, *rows.values()])
            write_text(self.path, text.getvalue())

    def _rows(self) -> dict[str, list[str]]:
        if not self.path.exists():
            return {}
        rows = list(csv.reader(io.StringIO(self.path.read_text("utf-8-sig", "replace"))))
        if rows[:1] != [self.header]:
            raise UsageError(f"{self.path} is not this model's table, and would be lost. Move it, or change --out.")
        return {row[0]: row for row in rows[1:] if row}


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula. Bytes of another encoding become escapes."""
    cell = cell.encode(errors="backslashreplace").decode()
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
