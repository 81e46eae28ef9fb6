"""A folder's `volumes.csv`.

Only a table that is as we wrote it is ever written again. No reader could take up all that spreadsheets and people do
to one and give it back unchanged, so such a table is left alone, and the rows go into one beside it.
"""

import csv
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

from fedpipeline.errors import UsageError
from fedpipeline.inference.measurements import ratio_names, volume_names
from fedpipeline.inference.outputs import Segmentation
from fedpipeline.inference.stamps import MASK_ENDING, digest_of_bytes, is_vacant
from fedpipeline.storage import atomically, locked, numbered
from fedpipeline.tasks import Task

VOLUMES = "volumes.csv"
EARLIER_VOLUMES = "volumes-earlier.csv"
DIGEST_ATTRIBUTE = "user.fedpipeline.digest"
HEADER = r"case(,[^\sA-Z,]+)+,quality"
NUMBER = r"(\d+\.\d\d)?"
CELLS = {"case": r".+", "sequence": r"\w*", "model": r"(shipped|trained)-[0-9a-f]{8}", "quality": r"ok|failed: .+"}

Row = list[str]


@dataclass(frozen=True)
class _OwnTable:
    """A table that is as we wrote it. That is `certain` if the file system has kept a digest of it.

    A copy, an earlier release's table and some file systems have none. Then every byte must be in our form.
    """

    header: Row
    rows: dict[str, Row]
    certain: bool = True

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for any other file."""
        if path.is_symlink() or not path.is_file():
            return None
        content, digest = path.read_bytes(), _stored_digest(path)
        if digest and digest != digest_of_bytes(content):
            return None
        try:
            header, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
        except ValueError, csv.Error:
            return None
        table = cls(header, {row[0]: row for row in rows if row}, certain=bool(digest))
        return table if digest or (table.as_bytes() == content and table.has_our_cells()) else None

    def has_our_cells(self) -> bool:
        patterns = [re.compile(CELLS.get(column, NUMBER), re.DOTALL) for column in self.header]
        return bool(re.fullmatch(HEADER, ",".join(self.header))) and all(
            len(row) == len(patterns) and all(map(re.Pattern.fullmatch, patterns, row, strict=True))
            for row in self.rows.values()
        )

    def as_bytes(self) -> bytes:
        text = io.StringIO()
        csv.writer(text).writerows([self.header, *self.rows.values()])
        return text.getvalue().encode()

    def write(self, path: Path) -> None:
        content = self.as_bytes()
        with atomically(path) as draft:
            draft.write_bytes(content)
            if sys.platform == "linux":
                with suppress(OSError):
                    os.setxattr(draft, DIGEST_ATTRIBUTE, digest_of_bytes(content).encode())


class VolumeTable:
    """Enters the cases of one call. Rows of other cases, from earlier calls, are kept.

    A table of a three-tissue model makes way for one of structures, and is kept whole under another name.
    """

    def __init__(self, folder: Path, task: Task, model: str) -> None:
        self.path, self.task, self.model = folder / VOLUMES, task, model
        self.header = _header(task)
        self.in_use = self.path
        self._refuse_another_models()

    def enter(self, result: Segmentation) -> Segmentation:
        """Add or replace a case's row. Returns the result with its `table`, and with a note if that is news."""
        with locked(self.path.parent):  # another call may be filling the same folder
            if not result.mask and self.path.with_name(result.case + MASK_ENDING).exists():
                return result  # a failed case keeps its earlier row if the mask that the row describes is still there
            if self._is_of_three_tissues():
                moved = self.path.rename(next(filter(is_vacant, _numbered(self.path.with_name(EARLIER_VOLUMES)))))
                result = replace(result, others=(*result.others, moved))
            row = self._row(result)
            path = next(each for each in chain([self.in_use], _numbered(self.path)) if self._put(row, result, each))
        if path not in (self.in_use, self.path):
            note = f"{self.path} is not as this program wrote it, and is left as it is. The rows are in {path}."
            result = replace(result, others=(*result.others, path), notes=(*result.notes, note))
        self.in_use = path
        return replace(result, table=path)

    def _row(self, result: Segmentation) -> Row:
        cells = [f"{result.volumes[key]:.2f}" if key in result.volumes else "" for key in _keys(self.task)]
        cells += [result.sequence or "", self.model] if self.task.tissues else []
        return [_as_text(result.case), *cells, _as_text(f"failed: {result.problem}" if result.problem else "ok")]

    def _put(self, row: Row, result: Segmentation, path: Path) -> bool:
        """Put the row into the table at `path`, if that changes nothing of the user's."""
        table = _OwnTable(self.header, {}) if is_vacant(path) else _OwnTable.read(path)
        if not table or table.header != self.header:
            return False
        if (earlier := table.rows.get(row[0])) == row:
            return True
        if earlier and not table.certain and result.skipped and not result.corrected:
            return False  # the masks are as they were, so someone has typed into their row
        replace(table, rows=table.rows | {row[0]: row}).write(path)
        return True

    def _refuse_another_models(self) -> None:
        """The folder's masks are then of other classes too. A user, though, may have added or removed columns."""
        if (table := _OwnTable.read(self.path)) and table.header != self.header and not self._is_of_three_tissues():
            theirs, ours = set(table.header), set(self.header)
            if table.certain or "model" in theirs - ours or not (theirs <= ours or ours <= theirs):
                raise UsageError(f"{self.path} is not this model's table, and would be lost. Move it, or change --out.")

    def _is_of_three_tissues(self) -> bool:
        """A spreadsheet may have changed the separator, and a user may have added columns."""
        if not (self.task.tissues and self.path.is_file()):
            return False
        with self.path.open(encoding="utf-8", errors="replace") as file:
            columns = set(re.findall(r"\w+", file.readline()))
        of_structures = {"intracranial_ml", "sequence", *_columns(self.task.classes, self.task)}
        return "grey_matter_ml" in columns and columns.isdisjoint(of_structures)


def _stored_digest(path: Path) -> str:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, DIGEST_ATTRIBUTE).decode(errors="replace")
    return ""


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
