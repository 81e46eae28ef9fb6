"""The tables beside the masks: `volumes.csv`, and the names of the masks' values."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from fedpipeline.errors import UsageError
from fedpipeline.inference.measurements import ratio_names, volume_names
from fedpipeline.storage import locked, numbered, write_text
from fedpipeline.tasks import Task

VOLUMES = "volumes.csv"
EARLIER_VOLUMES = "volumes-earlier.csv"


class VolumeTable:
    """A folder's `volumes.csv`. Rows of other cases, from earlier calls, are kept.

    A table of a three-tissue model makes way for one of structures, and is kept whole under another name.
    """

    def __init__(self, folder: Path, task: Task, model: str) -> None:
        self.path, self.task, self.model = folder / VOLUMES, task, model
        self.header = _header(task)
        self._rows()

    def put(self, case: str, volumes: Mapping[str, float], quality: str, sequence: str | None) -> Path | None:
        """Add or replace a case's row. Returns where an earlier table went, if one had to make way."""
        moved = None
        cells = [f"{volumes[key]:.2f}" if key in volumes else "" for key in _keys(self.task)]
        cells += [sequence or "", self.model] if self.task.tissues else []
        with locked(self.path.parent):  # another call may be filling the same folder
            if (rows := self._rows()) is None:
                moved = self.path.rename(_free_name(self.path.with_name(EARLIER_VOLUMES)))
            rows = (rows or {}) | {_as_text(case): [_as_text(case), *cells, _as_text(quality)]}
            text = io.StringIO()
            csv.writer(text).writerows([self.header, *rows.values()])
            write_text(self.path, text.getvalue())
        return moved

    def _rows(self) -> dict[str, list[str]] | None:
        """The rows by case, or None for a table that is to make way."""
        if not self.path.exists():
            return {}
        header, *rows = list(csv.reader(io.StringIO(self.path.read_text("utf-8-sig", "replace")))) or [[]]
        if header == self.header:
            return {row[0]: row for row in rows if row}
        # A spreadsheet may have changed the separator, and a user may have added columns.
        if self.task.tissues and "grey_matter_ml" in "".join(header) and "intracranial_ml" not in "".join(header):
            return None
        raise UsageError(f"{self.path} is not this model's table, and would be lost. Move it, or change --out.")


def write_label_table(path: Path, task: Task) -> None:
    """Each value's name and colour, as BIDS lists them. A table that is there stays, since it may be a user's."""
    if not path.exists():
        rows = [f"{each.value}\t{each.title}\t#{bytes(each.colour).hex()}\n" for each in task.described.values()]
        write_text(path, "".join(["index\tname\tcolor\n", *rows]))


def _keys(task: Task) -> list[str]:
    return [*volume_names(task), *ratio_names(task)]


def _header(task: Task) -> list[str]:
    columns = [f"{task.title(key).lower().replace(' ', '_')}_ml" for key in volume_names(task)]
    return ["case", *columns, *ratio_names(task), *(["sequence", "model"] if task.tissues else []), "quality"]


def _free_name(path: Path) -> Path:
    names = (each.with_name(each.name + path.suffix) for each in numbered(path.with_suffix("")))
    return next(each for each in names if not each.exists())


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula. Bytes of another encoding become escapes."""
    cell = cell.encode(errors="backslashreplace").decode()
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
