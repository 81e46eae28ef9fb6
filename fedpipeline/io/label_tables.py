"""BIDS's `dseg.tsv`: which table describes a label, and what it says that the label's values mean."""

import csv
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedpipeline.errors import InputError
from fedpipeline.io.tissue_labels import drawable_classes
from fedpipeline.io.volume import without_suffix
from fedpipeline.tasks import SHIPPED_TASK, Task
from fedpipeline.tasks.classes import class_meant
from fedpipeline.tasks.labellings import BACKGROUND, Values, agrees_with
from fedpipeline.tasks.structures import OUTER_CSF

MAX_BYTES = 2**22
# A table may lie above these folders, and above one that has the subject's name.
INNER_FOLDERS = re.compile(r"(sub|ses)-.+|anat|dwi|perf|func|labels(tr|ts)?|masks|derivatives", re.IGNORECASE)
MASK_SUFFIXES = ("mask", "msk", "roi", "lesion")  # such a file marks one thing, and no table speaks of it
BARE_NAMES = ("dseg", "seg", "segmentation", "label", "labels")  # of a label in its subject's folder
DELIMITERS = ("\t", ";", ",", " ")
WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,5})(?:[.,]00?)?")  # as a spreadsheet may format it; 1.000 may be a thousand
STANDARD_TISSUES = {"1": "gm", "2": "wm", "3": "csf"}  # BIDS's own numbers, which the column `mapping` holds


@dataclass(frozen=True)
class LabelTable:
    """The `names` of each value: its own first, then its abbreviation and the tissue that it is mapped to."""

    path: Path
    names: dict[int, list[str]]

    @classmethod
    def of(cls, label: Path) -> Self | None:
        """The table beside the label or, as BIDS inherits it, the nearest one above whose entities the label has."""
        label = Path(os.path.abspath(label))
        *entities, suffix = (stem := without_suffix(label.name).lower()).split("_")
        if suffix in MASK_SUFFIXES or not label.is_file():
            return None
        is_named_as_ours = suffix == "dseg" and not re.search(r"_desc-(?!structures_)", stem)
        for folder in label.parents:
            tables = {path: path.stem.lower().split("_") for path in folder.glob("*dseg.tsv", case_sensitive=False)}
            fitting = [path for path, parts in tables.items() if set(parts) <= {*entities, "dseg"}]
            if not is_named_as_ours:  # the tables that `segment` wrote speak of its masks alone
                fitting = [path for path in fitting if not _is_ours(path)]
            if fitting:
                return cls.read(max(sorted(fitting), key=lambda path: len(tables[path])))
            is_subjects = stem.startswith(f"{folder.name.lower()}_") or (folder == label.parent and stem in BARE_NAMES)
            is_inner = is_subjects or INNER_FOLDERS.fullmatch(folder.name)
            if (folder / "dataset_description.json").exists() or not (is_inner or folder.parent.name == "derivatives"):
                break
        return None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a table, or name the line that cannot be understood."""
        names: dict[int, list[str]] = {}
        for line, row in _rows(path):
            if not (number := WHOLE_NUMBER.fullmatch(row.get("index", ""))) or not row.get("name"):
                raise InputError(f"{path}, line {line}: it needs a whole number as `index`, and a `name`. Correct it.")
            texts = [row["name"], row.get("abbreviation", ""), STANDARD_TISSUES.get(row.get("mapping", ""), "")]
            if (earlier := names.setdefault(int(number[1]), texts))[0] != row["name"]:
                raise InputError(f"{path}, line {line}: {number[1]} is already '{earlier[0]}'. Give it one name.")
        if not names:
            raise InputError(f"{path} names no value. Add a line for each, or remove the file.")
        return cls(path, {value: texts for value, texts in names.items() if 0 < value < 2**16})

    def values(self, task: Task, stated: Values, present: Collection[int], *, ignore_others: bool) -> Values | None:
        """The values of each class that the table names, or None if it leaves them to be counted from 1.

        What the site has `stated` comes first, unless it only counts the classes from 1. A value that is `present` in
        the label must mean something, unless `ignore_others` leaves it out.
        """
        meanings = self._meanings(task)
        if stated and agrees_with(stated, meanings):
            listed = {value for each in stated.values() for value in each}
            if ignore_others or listed.issuperset(present):
                return stated
            meanings |= {value: key for key, each in stated.items() for value in each}
        elif not _counts_from_one(stated, task):
            return stated
        if not meanings and not task.fixed_classes:
            return None  # the user has named the values 1, 2 and so on in other words
        for value in () if ignore_others and meanings else sorted(set(present) - meanings.keys()):
            said = f"calls {value} '{self.names[value][0]}'" if value in self.names else f"does not list {value}"
            raise InputError(
                f"{self.path} {said}, but each value of its labels must be one of "
                f"{[each.name for each in task.tissue_classes] + list(task.classes)}. Correct the table, or in a "
                "federation file give all values under the site's `labels`, where `background: other` covers the rest."
            )
        values: dict[str, list[int]] = {}
        for value, key in meanings.items():
            # A table of all structures may come with labels of a few.
            if value in present or not (task.tissues and key in task.classes):
                values.setdefault(key, []).append(value)
        return values

    def _meanings(self, task: Task) -> dict[int, str]:
        known = [*drawable_classes(task), BACKGROUND]
        meant = {value: [class_meant(text, known) for text in texts if text] for value, texts in self.names.items()}
        meanings = {value: name for value, names in meant.items() if (name := next(filter(None, names), None))}
        if task.tissues and not {"gm", "wm"} & set(meanings.values()) and set(task.classes) & set(meanings.values()):
            # Among structures, as in FreeSurfer's table, "CSF" is the fluid outside the ventricles.
            return {value: OUTER_CSF if name == "csf" else name for value, name in meanings.items()}
        return meanings


def table_text(task: Task) -> str:
    """The table that `segment` writes: each class's value, name and colour."""
    rows = [f"{each.value}\t{each.title}\t#{bytes(each.colour).hex()}\n" for each in task.described.values()]
    return "".join(["index\tname\tcolor\n", *rows])


def _is_ours(path: Path) -> bool:
    """Whether it is, to the letter, the table of tissues that `segment` writes."""
    lines = table_text(SHIPPED_TASK.tissues or SHIPPED_TASK).splitlines()
    try:
        return path.stat().st_size < 256 and path.read_text("utf-8").splitlines() == lines
    except OSError, ValueError:  # reading it as a table will name it
        return False


def _counts_from_one(stated: Values, task: Task) -> bool:
    """Whether the values say no more than a list of `classes` does. Only structures may be listed in any order."""
    keys, ordered = [key for key in stated if key != BACKGROUND], (task.tissues or task).classes
    in_order = [key for key in keys if key in ordered] == [name for name in ordered if name in keys]
    return in_order and all(number in stated[key] for number, key in enumerate(keys, 1))


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the cells, by column, of each row under the header. Blank rows and comments are left out."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes. Check that it is a table of labels.")
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()  # class names are ASCII
        start, delimiter, header = _header(path, lines)
        rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells) or [cell.lower() for cell in cells] == header:
                continue
            if delimiter == " ":
                cells = _with_whole_name(list(filter(None, cells)), header)
            named = dict(zip(header, cells, strict=False))
            # A comment starts with #, but so does a colour.
            if not cells[0].startswith("#") or WHOLE_NUMBER.fullmatch(named.get("index", "")):
                yield start + rows.line_num, named
    except (OSError, csv.Error) as error:
        raise InputError(f"{path} cannot be read ({error}). Save it again as tab-separated text.") from error


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and columns. A title may stand above it."""
    for number, line in enumerate(lines[:50], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
            columns = [cell.strip().lower() for cell in cells]
            if columns.count("index") == columns.count("name") == 1 and not line.startswith("#"):
                return number, delimiter, columns
    raise InputError(
        f"{path} has no line with the columns `index` and `name`. Add it, and save the table as tab-separated UTF-8."
    )


def _with_whole_name(cells: list[str], header: list[str]) -> list[str]:
    """Where spaces part the columns, the words that are left over belong to the name."""
    first = header.index("name")
    end = first + 1 + max(len(cells) - len(header), 0)
    return [*cells[:first], " ".join(cells[first:end]), *cells[end:]]
