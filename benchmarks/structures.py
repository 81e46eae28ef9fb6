"""`task: custom` on real structures, with default settings: Dice on cases kept out, and what training costs.

python -m benchmarks.structures DATA OUT

DATA holds `miccai2012` and `hippocampus`. Run it on an idle machine. It resumes after the last finished measurement.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.ledger import Ledger
from benchmarks.page import publish, table
from benchmarks.prepared import prepared
from benchmarks.process import measure

RUNS = {  # each federation's data set, and its row
    "all": ("miccai", "MICCAI, 27 structures"),
    "pairs": ("miccai", "MICCAI, six pairs, drawn at every site"),
    "partial": ("miccai", "MICCAI, six pairs, two at each site"),
    "hippocampus": ("hippocampus", "the Decathlon's hippocampus"),
}
DOWNLOADS = {"miccai": "miccai2012", "hippocampus": "hippocampus"}
HEADER = ["federation", "mean Dice", "lowest class", "lowest scan", "rounds", "minutes", "MiB", "masks `ok`"]


def row(name: str, data: Path, out: Path) -> list[str]:
    """Train one federation, segment its test set, and score the masks."""
    dataset, title = RUNS[name]
    sites = prepared(out / dataset, "structures", dataset, data / DOWNLOADS[dataset])
    run, masks, ledger = out / f"runs/{name}", out / f"masks/{name}", Ledger(out / "ledger")
    command = partial(measure, sys.executable, "-m", "fedpipeline")
    train = partial(command, "run-federation", sites / f"{name}.yaml", "--out", run, "--overwrite")
    cost = ledger.cost(f"{name}, training", train)
    segment = partial(command, "segment", sites / "test", "--model", run, "--out", masks, statuses=(0, 1))
    ledger.cost(f"{name}, segmenting", segment)
    scoring = ledger.cost(
        f"{name}, scoring", partial(command, "evaluate", masks, sites / f"{name}-test.yaml", "--json")
    )
    scores = json.loads(scoring.printed)
    classes = {title: each["dice"] for title, each in scores["mean"].items()}
    scans = [mean(each["dice"] for each in case.values()) for case in scores["cases"].values()]
    worst = min(classes, key=lambda title: classes[title])
    passed = sum(line.endswith(",ok") for line in (masks / "volumes.csv").read_text("utf-8").splitlines())
    return [
        title,
        f"{mean(classes.values()):.4f}",
        f"{classes[worst]:.3f}, {worst}",
        f"{min(scans):.3f}",
        str(len(json.loads((run / "metrics.json").read_bytes())["rounds"])),
        f"{cost.seconds / 60:.1f}",
        f"{cost.peak_mib:,.0f}",
        f"{passed} of {len(scans)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--page", type=Path, help="also write the table into this page, such as docs/results.md")
    given = parser.parse_args()
    print(text := table(HEADER, [row(name, given.data.resolve(), given.out.resolve()) for name in given.runs]))
    if given.page:
        publish(given.page, "structures", text)


if __name__ == "__main__":
    main()
