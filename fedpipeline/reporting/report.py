"""`report.html`: one file that opens offline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from fedpipeline.reporting.summary import closing_table
from fedpipeline.storage import write_text


def write_report(path: Path, metrics: Mapping[str, Any], settings: str) -> None:
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("report.html")
    title, header, sections = closing_table(metrics)
    write_text(path, template.render(title=title, header=header, sections=sections, metrics=metrics, settings=settings))
