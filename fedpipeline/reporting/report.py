"""`report.html`: one file that opens offline."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from jinja2 import Environment, PackageLoader
from PIL import Image

from fedpipeline.reporting.curves import SITE_COLOURS, learning_curves
from fedpipeline.reporting.learned import unlearned_notice
from fedpipeline.reporting.summary import ARMS, closing_table, drawn_keys, site_dice, task_of_run
from fedpipeline.storage import write_text

NOISE = 0.01  # a smaller difference in mean Dice is not called a gain or a loss


@dataclass(frozen=True)
class Shown:
    """A case: for each kind of mask, its three planes."""

    caption: str
    rows: Mapping[str, Sequence[Image.Image]]


@dataclass(frozen=True)
class Pictures:
    cases: Sequence[Shown]
    steps: Sequence[Image.Image]


def write_report(path: Path, metrics: Mapping[str, Any], settings: str, pictures: Pictures | None = None) -> None:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["embedded"] = _embedded
    heading, header, sections = closing_table(metrics)
    task = task_of_run(metrics)
    page = environment.get_template("report.html").render(
        metrics=metrics,
        gains=list(_gains(metrics)),
        table={"heading": heading, "header": header, "sections": sections},
        curves=learning_curves(metrics),
        site_colours=dict(zip(metrics["sites"], SITE_COLOURS * len(metrics["sites"]), strict=False)),
        attendance=list(_attendance(metrics)),
        pictures=pictures,
        class_colours={each.title: each.colour for each in task.described.values()},
        unlearned=metrics["unlearned"] and unlearned_notice(metrics["unlearned"], task),
        has_first_stage="threshnet" in task.bundles,
        settings=settings,
    )
    write_text(path, page)


def _gains(metrics: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each site's Dice, as a mean over the classes that it has drawn, and what it says."""
    for name, site in metrics["sites"].items():
        rows = {arm: row[: len(drawn_keys(metrics))] for arm, row in site_dice(metrics, site).items() if arm in ARMS}
        dice = {arm: mean(known) for arm, row in rows.items() if (known := [each for each in row if each is not None])}
        if "federated" not in dice:
            verdict = "Unknown: it " + ("sent no scores" if site["validate"] else "has no validation subject")
        elif "alone" not in dice:
            verdict = "Not measured"
        else:
            gain = dice["federated"] - dice["alone"]
            verdict = f"{'Yes' if gain > NOISE else 'No' if gain < -NOISE else 'No clear change'}: {gain:+.3f}".replace(
                "-", "−"
            )
        yield {"site": name, "subjects": site["validate"], "dice": dice, "verdict": verdict}


def _attendance(metrics: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A networked site knows who else took part, but not what they sent."""
    rounds = metrics["rounds"]
    for name in dict.fromkeys(name for record in rounds for name in (*record["sites"], *record["absent"])):
        own = [record["sites"][name] for record in rounds if record["sites"].get(name)]
        reasons: dict[str, list[int]] = {}
        for record in rounds:
            if name not in record["sites"]:
                reasons.setdefault(record["absent"].get(name, "it was not a member"), []).append(record["round"])
        yield {
            "site": name,
            "present": [name in record["sites"] for record in rounds],
            "reasons": reasons,
            **{key: sum(each[key] for each in own) for key in ("bytes_up", "bytes_down")},
        }


def _embedded(picture: Image.Image | str) -> str:
    """A picture, or the text of an SVG, as a URL that holds it."""
    if isinstance(picture, str):
        return f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}"
    picture.save(content := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
