"""Volumes, and the table that lists them."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedpipeline.errors import UsageError
from fedpipeline.storage import locked, write_text
from fedpipeline.tasks import Task

FEW_CLASSES = 8  # with more, it is faster to leave out the background before counting


def measure(mask: np.ndarray, task: Task, voxel_ml: float) -> dict[str, float]:
    """The mL of each class, then those of the task's sums and ratios that its classes allow."""
    flat = mask.ravel("K")
    labelled = flat[flat > 0] if len(task.classes) > FEW_CLASSES else flat
    volumes = {name: int(np.count_nonzero(labelled == value)) * voxel_ml for name, value in task.values.items()}
    for name, parts in task.sums.items():
        if set(parts) <= set(task.classes):
            volumes[name] = sum(volumes[part] for part in parts)
    for name in _ratios(task):
        above, below = (sum(volumes[part] for part in parts) for parts in task.ratios[name])
        if below:
            volumes[name] = above / below
    return volumes


def in_words(volumes: Mapping[str, float], task: Task) -> str:
    """The measurements in one line. Small volumes get a second decimal."""
    return ", ".join(
        f"{task.title(key)} {value:.1f}"
        if key in _ratios(task)
        else f"{task.title(key)} {value:.{2 if 0 < value < 1 else 1}f} mL"
        for key, value in volumes.items()
    )


def _ratios(task: Task) -> list[str]:
    return [name for name, (above, below) in task.ratios.items() if {*above, *below} <= set(task.classes)]


class VolumeTable:
    """A `volumes.csv`. Rows of other cases, from earlier calls, are kept."""

    def __init__(self, path: Path, task: Task) -> None:
        self.path = path
        volumes = [*([each.name for each in task.fixed_classes] or task.classes), *task.sums]
        self.keys = [*volumes, *_ratios(task)]
        columns = [f"{task.title(key).lower().replace(' ', '_')}_ml" for key in volumes]
        self.header = ["case", *columns, *_ratios(task), "quality"]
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
