"""FANTOM's table: pooled, and federated with no, shared and local discriminators, over three folds.

    python -m benchmarks.fantom spes DOWNLOAD OUT --preset paper

Repeat the command to resume it. Scores are means over the test subjects that have a lesion.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.folds import Fold, folds_of, metrics_of

ROWS = ("pooled", "none", "shared", "local")
METRICS = {"dice": "Dice", "precision": "precision", "sensitivity": "recall"}


def changes(row: str, fold: Fold, preset: str) -> dict[str, Any]:
    if row != "pooled":
        return {"preset": preset, "discriminators": row}
    from fedpipeline.training.bundle import Bundle

    sites, steps = fold.settings["sites"].values(), Bundle.shipped("sumnet_fantom", preset).config("train")["steps"]
    everyone = {"path": "sites"} | {
        key: [name for site in sites for name in site[key]] for key in ("train", "validate")
    }
    return {"preset": preset, "steps": steps and steps * len(sites), "sites": {"pooled": everyone}}


def rule_dice(fold: Fold, run: Path) -> dict[str, float]:
    """The threshold rule's Dice on each test subject that has a lesion."""
    from fedpipeline.imaging.cohort import find_cohort, load_record
    from fedpipeline.reporting.metrics import overlap_scores
    from fedpipeline.training.bundle import Bundle

    task = Bundle(run / "bundles/sumnet_fantom").task
    subjects = {case.name: load_record(find_cohort(case, task).train[0], task) for case in fold.test_cases}
    return {name: overlap_scores(s.by_rule, s.truth > 0)["dice"] for name, s in subjects.items() if s.truth.any()}


def spread(values: Sequence[float]) -> str:
    return f"{mean(values):.3f} ± {stdev(values):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="as data_prep/stroke.py names it")
    parser.add_argument("download", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--preset", default="compact")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    folds, preset = folds_of(arguments.dataset, arguments.download, arguments.out), arguments.preset
    runs = {
        row: [fold.train(f"{preset}-{row}", changes(row, fold, preset)) for fold in folds] for row in arguments.rows
    }

    rules = [rule_dice(fold, run) for fold, run in zip(folds, runs[arguments.rows[0]], strict=True)]
    print(f"\n{sum(map(len, rules))} test subjects with a lesion; mean ± standard deviation over folds\n")
    print(f"| | class | {' | '.join(METRICS.values())} | MB per site and round |\n" + "| --- " * 6 + "|")
    print(f"| {folds[0].settings['rule']} | whole lesion | {spread([mean(rule.values()) for rule in rules])} | | | |")
    for row, trained in runs.items():
        scores = [fold.score(run) for fold, run in zip(folds, trained, strict=True)]
        site = next(iter(metrics_of(trained[0])["rounds"][-1]["sites"].values()))
        traffic = "" if row == "pooled" else f"{(site['bytes_up'] + site['bytes_down']) / 1e6:.2f}"
        for name in next(iter(scores[0].values())):
            cells = [
                spread(
                    [
                        mean(cases[case][name][metric] for case in rule)
                        for cases, rule in zip(scores, rules, strict=True)
                    ]
                )
                for metric in METRICS
            ]
            print(
                f"| {row if row == 'pooled' else f'discriminators: {row}'} | {name} | {' | '.join(cells)} | {traffic} |"
            )


if __name__ == "__main__":
    main()
