"""A run's closing table, as text cells that the terminal and the report both show."""

from collections.abc import Mapping
from typing import Any

from fedpipeline.tissues import NAMES

# label, arm, bundle, metric
ROWS = (
    ("federated", "federated", "refiner", "dice"),
    ("alone", "alone", "refiner", "dice"),
    ("pooled", "pooled", "refiner", "dice"),
    ("ThreshNet only", "federated", "threshnet", "dice"),
    ("best thresholds", "federated", "threshnet", "best_dice"),
)


def closing_table(metrics: Mapping[str, Any]) -> tuple[str, list[str], list[list[list[str]]]]:
    """The title, the header, and each site's rows."""
    classes = metrics["classes"]
    title = "Dice on each site's validation subjects" + " (simulated data)" * metrics["simulated"]
    sections = []
    for name, site in metrics["sites"].items():
        rows = [
            ["", "", label, *(f"{site[arm][bundle][f'{metric}_{c}']:.3f}" for c in classes)]
            for label, arm, bundle, metric in ROWS
            if site.get(arm)
        ] or [["", "", "no answer" if site["validate"] else "no validation", *[""] * len(classes)]]
        rows[0][:2] = name, f"{site['train']} + {site['validate']}"
        sections.append(rows)
    return title, ["site", "train + validate", "model", *(NAMES[c] for c in classes)], sections
