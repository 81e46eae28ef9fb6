"""Telling a table that is as we wrote it from one that a spreadsheet or a person has saved."""

import csv
import io
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedpipeline.storage import atomically, digest_of_bytes

DIGEST_ATTRIBUTE = "user.fedpipeline.digest"
HEADER = r"case(,[^\sA-Z,]+)+,quality"
NUMBER = r"(\d+\.\d\d)?"
CELLS = {"case": r".+", "sequence": r"\w*", "model": r"(shipped|trained)-[0-9a-f]{8}", "quality": r"ok|failed: .+"}

Row = list[str]


@dataclass(frozen=True)
class OwnTable:
    """A table in which every byte is in our form, with its `rows` by case.

    It is `verified` if a digest shows that nobody has typed into it. The digest is an extended attribute of the file,
    so a copy, an earlier release's table and tables on other systems than Linux have none.
    """

    header: Row
    rows: dict[str, Row]
    verified: bool = True

    @classmethod
    def read(cls, path: Path, known_digest: str = "") -> Self | None:
        """None for any other file. A `known_digest` verifies the table as the file's own would."""
        if path.is_symlink() or not path.is_file():
            return None
        try:
            content = path.read_bytes()
            header, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
        except PermissionError, ValueError, csv.Error:
            return None
        stored_digest = _stored_digest(path)
        verified = digest_of_bytes(content) in (stored_digest, known_digest)
        table = cls(header, {row[0]: row for row in rows if row}, verified)
        if verified or (not stored_digest and table.as_bytes() == content and table.has_our_cells()):
            return table
        return None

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

    def write(self, path: Path) -> str:
        """Returns the digest that verifies the file, or "" if the table may hold what someone has typed."""
        content = self.as_bytes()
        digest = digest_of_bytes(content) if self.verified else ""
        with atomically(path) as draft:
            draft.write_bytes(content)
            if sys.platform == "linux" and digest:
                with suppress(OSError):  # not every file system has extended attributes
                    os.setxattr(draft, DIGEST_ATTRIBUTE, digest.encode())
        return digest


def _stored_digest(path: Path) -> str:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, DIGEST_ATTRIBUTE).decode(errors="replace")
    return ""
