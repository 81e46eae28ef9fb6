"""Tables as the docs show them."""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import mean, stdev

from fedpipeline.storage import write_text


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def spread(values: Iterable[float], places: int = 3, *, sign: str = "") -> str:
    """The mean and, of several values, the standard deviation."""
    values = list(values)
    text = f"{mean(values):{sign}.{places}f}".replace("-", "−")
    return text + (f" ± {stdev(values):.{places}f}" if values[1:] else "")


def publish(page: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`."""
    marked = f"(<!-- {name} -->\n).*(<!-- /{name} -->)"
    changed, count = re.subn(marked, lambda m: f"{m[1]}\n{text}\n{m[2]}", page.read_text("utf-8"), flags=re.S)
    if not count:
        raise ValueError(f"{page} has no place marked <!-- {name} -->.")
    write_text(page, changed)
