"""Learning curves as SVG. They hold no name: the page's legend does, as text."""

import io
from collections.abc import Callable, Mapping
from itertools import cycle
from statistics import mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedpipeline.reporting.summary import task_of_run

SITE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


def learning_curves(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Each curve by its caption. One that was measured in only the last of several rounds is no curve."""
    final = task_of_run(metrics).bundles[-1]

    def loss(record: Mapping[str, Any]) -> float | None:
        return record.get("training", {}).get(final, {}).get("loss")

    def dice(record: Mapping[str, Any]) -> float | None:
        scores = [dice for key, dice in record.get("validation", {}).get(final, {}).items() if key.startswith("dice_")]
        return mean(scores) if scores else None

    curves = {"Training loss": _curve(metrics, loss), "Validation Dice, mean over the classes": _curve(metrics, dice)}
    return {caption: curve for caption, curve in curves.items() if curve}


def _curve(metrics: Mapping[str, Any], value_of: Callable[[Mapping[str, Any]], float | None]) -> str | None:
    figure = Figure((4.2, 2.8), layout="constrained")
    axes = figure.subplots()
    for site, colour in zip(metrics["sites"], cycle(SITE_COLOURS)):
        values = {record["round"]: value_of(record["sites"].get(site, {})) for record in metrics["rounds"]}
        if points := {number: value for number, value in values.items() if value is not None}:
            axes.plot(
                list(points), list(points.values()), "o-" if len(points) < 20 else "-", color=colour, markersize=4
            )
    if not any(len(line.get_xydata()) >= min(len(metrics["rounds"]), 2) for line in axes.lines):  # type: ignore[arg-type]
        return None
    axes.set(xlabel="round", xlim=(-0.5, len(metrics["rounds"]) - 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e5e5")
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()
