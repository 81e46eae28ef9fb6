"""Tissue volumes, and the table that lists them."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedpipeline.errors import UsageError
from fedpipeline.storage import write_text
from fedpipeline.tissues import NAMES, VALUES

COLUMNS = {key: f"{name.lower().replace(' ', '_')}_ml" for key, name in (NAMES | {"brain": "whole brain"}).items()}
HEADER = ["case", *COLUMNS.values(), "quality"]


def measure(mask: np.ndarray, classes: Sequence[str], voxel_ml: float) -> dict[str, float]:
    """mL per class and, if the model labels every tissue, their sum as `brain`."""
    volumes = {name: int(np.count_nonzero(mask == VALUES[name])) * voxel_ml for name in classes}
    if volumes.keys() == VALUES.keys():
        volumes["brain"] = sum(volumes.values())
    return volumes


class VolumeTable:
    """A `volumes.csv`. Rows of other cases, from earlier calls, are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: dict[str, list[str]] = {}
        if path.exists():
            rows = list(csv.reader(io.StringIO(path.read_text("utf-8-sig", "replace"))))
            if rows[:1] != [HEADER]:
                raise UsageError(
                    f"{path} is not a table of this command's, and would be lost. Move it, or change --out."
                )
            self.rows = {row[0]: row for row in rows[1:] if row}

    def put(self, case: str, volumes: Mapping[str, float], quality: str) -> None:
        cells = [f"{volumes[key]:.2f}" if key in volumes else "" for key in COLUMNS]
        self.rows[_as_text(case)] = [_as_text(case), *cells, _as_text(quality)]
        text = io.StringIO()
        csv.writer(text).writerows([HEADER, *self.rows.values()])
        write_text(self.path, text.getvalue())


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
