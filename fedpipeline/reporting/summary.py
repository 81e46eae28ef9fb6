"""A run's closing table, as text cells that the terminal and the report both show."""

from collections.abc import Mapping
from typing import Any

from fedpipeline.tasks import Task, task_named

ARMS = ("federated", "adapted", "alone", "pooled")
MOST_COLUMNS = 6  # with more classes, each gets a row instead


def task_of_run(metrics: Mapping[str, Any]) -> Task:
    return task_named(metrics["task"], classes=metrics["classes"], all_csf=metrics.get("all_csf"))


def drawn_keys(metrics: Mapping[str, Any]) -> list[str]:
    """The classes, and then the groups of them that some site was scored on.

    Structures are listed only if they were scored, since labels of tissues fine-tune them too.
    """
    task = task_of_run(metrics)
    scored = (key for site in metrics["sites"].values() for key in site.get("federated", {}).get(task.bundles[-1], {}))
    keys = [key.removeprefix("dice_") for key in scored if key.startswith("dice_")]
    return list(dict.fromkeys([*(name for name in task.classes if name in keys or not task.tissues), *keys]))


def columns(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The title of each Dice that the table shows, by the name of its score."""
    task = task_of_run(metrics)
    whole = {"whole_dice": task.whole} if task.whole and len(task.classes) > 1 else {}
    return {f"dice_{key}": task.title(key) for key in drawn_keys(metrics)} | whole


def site_dice(metrics: Mapping[str, Any], site: Mapping[str, Any]) -> dict[str, list[float | None]]:
    """One site's Dice in each of the `columns`, for each model and baseline that it validated."""
    if not site["validate"]:
        return {}
    final, keys = task_of_run(metrics).bundles[-1], list(columns(metrics))
    rows = {arm: [site[arm].get(final, {}).get(key) for key in keys] for arm in ARMS if site.get(arm)}
    if threshnet := site.get("federated", {}).get("threshnet"):
        rows["ThreshNet only"] = [threshnet.get(key) for key in keys]
        rows["best thresholds"] = [threshnet.get(f"best_{key}") for key in keys]
    if metrics["rule"] and site.get("federated"):
        rows[f"rule {metrics['rule']}"] = [*[None] * (len(keys) - 1), site["federated"].get(final, {}).get("rule_dice")]
    return rows


def closing_table(metrics: Mapping[str, Any]) -> tuple[str, list[str], list[list[list[str]]]]:
    """The title, the header, and each site's rows: one for each model or, with many classes, for each class."""
    heading = "Dice on each site's validation subjects" + (" (simulated data)" if metrics["simulated"] else "")
    titles = list(columns(metrics).values())
    dice = {name: site_dice(metrics, site) for name, site in metrics["sites"].items()}
    header = ["model", *titles]
    if len(titles) > MOST_COLUMNS:
        models = list(dict.fromkeys(model for rows in dice.values() for model in rows))
        header, dice = ["class", *models], {name: _by_class(rows, titles, models) for name, rows in dice.items()}
    sections = []
    for name, site in metrics["sites"].items():
        rows = [
            ["", "", label, *("" if value is None else f"{value:.3f}" for value in values)]
            for label, values in dice[name].items()
        ] or [["", "", "no answer" if site["validate"] else "no validation", *[""] * (len(header) - 1)]]
        rows[0][:2] = name, f"{site['train']} + {site['validate']}"
        sections.append(rows)
    return heading, ["site", "train + validate", *header], sections


def _by_class(
    rows: Mapping[str, list[float | None]], titles: list[str], models: list[str]
) -> dict[str, list[float | None]]:
    """A site's table turned round, without the classes that it has not drawn."""
    turned = {
        title: [rows[model][index] if model in rows else None for model in models] for index, title in enumerate(titles)
    }
    return {title: values for title, values in turned.items() if any(value is not None for value in values)}
