"""A folder's `volumes.csv`.

Only a table that is as we wrote it is ever written again. No reader could take up all that spreadsheets and people do
to one and give it back unchanged, so such a table is left alone, and the rows go into one beside it.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from fedpipeline.errors import UsageError
from fedpipeline.inference.measurements import ratio_names, volume_names
from fedpipeline.inference.outputs import Segmentation
from fedpipeline.inference.stamps import MASK_ENDING, is_vacant
from fedpipeline.inference.table_files import OwnTable, Row
from fedpipeline.storage import locked, naming_full_disk, numbered
from fedpipeline.tasks import Task

VOLUMES = "volumes.csv"
EARLIER_VOLUMES = "volumes-earlier.csv"


class VolumeTable:
    """Enters the cases of one call. Rows of other cases, from earlier calls, are kept.

    A table of a three-tissue model makes way for one of structures, and is kept whole under another name.
    """

    def __init__(self, folder: Path, task: Task, model: str) -> None:
        self.path, self.task, self.model = folder / VOLUMES, task, model
        self.header = _header(task)
        self._in_use, self._digest = self.path, ""
        self._refuse_another_models()

    def enter(self, result: Segmentation) -> Segmentation:
        """Add or replace a case's row. Returns the result with its `table`, and with a note if that is news."""
        with naming_full_disk(self.path.parent), locked(self.path.parent):  # another call may be filling the folder
            if not result.mask and self.path.with_name(result.case + MASK_ENDING).exists():
                return result  # a failed case keeps its earlier row if the mask that the row describes is still there
            if self._is_of_three_tissues():
                with suppress(PermissionError):  # it is open in a spreadsheet, so the rows go beside it
                    moved = self.path.rename(self._place_for_earlier())
                    result = _with_note(result, moved, f"{self.path} had another model's columns, and is now {moved}.")
            for path in chain([self._in_use], _numbered(self.path)):
                if entered := self._put(result, path):
                    break
        assert entered
        if path not in (self._in_use, self.path):
            note = f"{self.path} was saved by another program or is open in one, and is left as it is."
            entered = _with_note(entered, path, f"{note} The rows are in {path}.")
        self._in_use = path
        return replace(entered, table=path)

    def _row(self, result: Segmentation) -> Row:
        cells = [f"{result.volumes[key]:.2f}" if key in result.volumes else "" for key in _keys(self.task)]
        cells += [result.sequence or "", self.model] if self.task.tissues else []
        return [_as_text(result.case), *cells, _as_text(f"failed: {result.problem}" if result.problem else "ok")]

    def _put(self, result: Segmentation, path: Path) -> Segmentation | None:
        """Put the row into the table at `path`, and return the result. None if that table must be left alone."""
        table = OwnTable(self.header, {}) if is_vacant(path) else OwnTable.read(path, self._digest)
        if not table or table.header != self.header:
            return None
        row = self._row(result)
        if (earlier := table.rows.get(row[0])) == row:
            return result
        if earlier and not table.verified:
            if result.skipped and not result.corrected:
                return None  # the masks are as they were, so someone has typed into their row
            table.write(copy := self._place_for_earlier())
            result = _with_note(result, copy, f"Rows of {path} are replaced. The table as it was is kept as {copy}.")
            table = replace(table, verified=True)
        try:
            self._digest = replace(table, rows=table.rows | {row[0]: row}).write(path)
        except PermissionError:  # Windows lets nobody replace a file that a spreadsheet has open
            if is_vacant(path):
                raise
            return None
        return result

    def _place_for_earlier(self) -> Path:
        return next(filter(is_vacant, _numbered(self.path.with_name(EARLIER_VOLUMES))))

    def _refuse_another_models(self) -> None:
        """The folder's masks are then of other classes too. A user, though, may have added or removed columns."""
        if (table := OwnTable.read(self.path)) and table.header != self.header and not self._is_of_three_tissues():
            theirs, ours = set(table.header), set(self.header)
            if table.verified or "model" in theirs - ours or not (theirs <= ours or ours <= theirs):
                raise UsageError(f"{self.path} is not this model's table, and would be lost. Move it, or change --out.")

    def _is_of_three_tissues(self) -> bool:
        """A spreadsheet may have changed the separator, and a user may have added columns."""
        if not (self.task.tissues and self.path.is_file()):
            return False
        with self.path.open(encoding="utf-8", errors="replace") as file:
            columns = set(re.findall(r"\w+", file.readline()))
        of_structures = {"intracranial_ml", "sequence", *_columns(self.task.classes, self.task)}
        return "grey_matter_ml" in columns and columns.isdisjoint(of_structures)


def _with_note(result: Segmentation, path: Path, note: str) -> Segmentation:
    return replace(result, others=(*result.others, path), notes=(*result.notes, note))


def _keys(task: Task) -> list[str]:
    return [*volume_names(task), *ratio_names(task)]


def _columns(keys: Sequence[str], task: Task) -> list[str]:
    return [f"{task.title(key).lower().replace(' ', '_')}_ml" for key in keys]


def _header(task: Task) -> Row:
    columns = _columns(volume_names(task), task)
    return ["case", *columns, *ratio_names(task), *(["sequence", "model"] if task.tissues else []), "quality"]


def _numbered(path: Path) -> Iterable[Path]:
    """`name.csv`, `name-2.csv` and so on."""
    return (each.with_name(each.name + path.suffix) for each in numbered(path.with_suffix("")))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula. Bytes of another encoding become escapes."""
    cell = cell.encode(errors="backslashreplace").decode()
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
