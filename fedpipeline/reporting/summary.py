"""A run's closing table, as text cells that the terminal and the report both show."""

from collections.abc import Mapping
from typing import Any

from fedpipeline.tasks import BUNDLES, title

ARMS = ("federated", "adapted", "alone", "pooled")


def columns(metrics: Mapping[str, Any]) -> list[str]:
    whole = metrics["task"] == "stroke" and len(metrics["classes"]) > 1
    return [*map(title, metrics["classes"]), *["whole lesion"] * whole]


def site_dice(metrics: Mapping[str, Any], site: Mapping[str, Any]) -> dict[str, list[float | None]]:
    """One site's Dice in each of the `columns`, for each model and baseline that it validated."""
    classes, final, width = metrics["classes"], BUNDLES[metrics["task"]][-1], len(columns(metrics))
    keys = [*(f"dice_{name}" for name in classes), "whole_dice"][:width]
    rows = {arm: [site[arm].get(final, {}).get(key) for key in keys] for arm in ARMS if site.get(arm)}
    if threshnet := site.get("federated", {}).get("threshnet"):
        rows["ThreshNet only"] = [threshnet.get(key) for key in keys]
        rows["best thresholds"] = [threshnet.get(f"best_{key}") for key in keys]
    if metrics["rule"] and site.get("federated"):
        rows[f"rule {metrics['rule']}"] = [*[None] * (width - 1), site["federated"].get(final, {}).get("rule_dice")]
    return rows


def closing_table(metrics: Mapping[str, Any]) -> tuple[str, list[str], list[list[list[str]]]]:
    """The title, the header, and each site's rows."""
    heading = "Dice on each site's validation subjects" + " (simulated data)" * metrics["simulated"]
    sections = []
    for name, site in metrics["sites"].items():
        rows = [
            ["", "", label, *("" if value is None else f"{value:.3f}" for value in dice)]
            for label, dice in site_dice(metrics, site).items()
        ] or [["", "", "no answer" if site["validate"] else "no validation", *[""] * len(columns(metrics))]]
        rows[0][:2] = name, f"{site['train']} + {site['validate']}"
        sections.append(rows)
    return heading, ["site", "train + validate", "model", *columns(metrics)], sections
