"""`task: custom` on real structures, with default settings: Dice on cases kept out, and what training costs.

python -m benchmarks.structures DATA OUT

DATA holds `miccai2012` and `hippocampus`. Run it on an idle machine. It resumes after the last finished measurement.
"""

import argparse
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks import interfaces
from benchmarks.ledger import Ledger
from benchmarks.page import publish, table
from benchmarks.peers import DATA_SETS, Peers, describe_data_set
from benchmarks.prepared import prepared
from benchmarks.process import measure
from benchmarks.speed import LABEL, cell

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


def speed_row(name: str, out: Path) -> list[str]:
    """Time a trained federation's model on its first test scan through each interface, beside nnU-Net."""
    (dataset, title), ledger, bundle = RUNS[name], Ledger(out / "ledger"), out / f"runs/{name}/bundles/unet"
    scans = sorted((out / dataset / "test").glob("*/*_T1w.nii.gz"))
    # nnU-Net plans an untrained network on the test scans and our masks, which have the same classes.
    folder, case = out / f"inputs/nnunet/Dataset{DATA_SETS[name]:03}_{name}", out / f"inputs/{name}"
    copies = {case / "ours/t1.nii.gz": scans[0], case / "peers/a_0000.nii.gz": scans[0]}
    for scan in scans:
        copies[folder / f"imagesTr/{scan.parent.name}_0000.nii.gz"] = scan
        copies[folder / f"labelsTr/{scan.parent.name}.nii.gz"] = out / f"masks/{name}/{scan.parent.name}_dseg.nii.gz"
    for copy, source in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    classes = json.loads((bundle / "configs/inference.json").read_bytes())["classes"]
    describe_data_set(folder, channels=1, labels={each: value for value, each in enumerate(classes, 1)})

    costs = [
        ledger.cost(f"{name}, {way}", partial(interfaces.segment, way, case / "ours", bundle), repeats=3)
        for way in interfaces.WAYS
    ]
    with interfaces.labelling({"a": case / "ours"}, bundle) as server:
        costs.append(ledger.cost(f"{name}, {LABEL}", partial(server.infer, "a"), repeats=3))
    costs.append(ledger.cost(f"{name}, nnU-Net", partial(Peers(out).nnunet, case / "peers", name), repeats=2))
    return [title, *map(cell, costs), f"{costs[-1].seconds / costs[0].seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--speed", action="store_true", help="also time segmenting, beside nnU-Net, which it installs")
    parser.add_argument("--page", type=Path, help="also write the first table into this page, such as docs/results.md")
    given = parser.parse_args()
    data, out = given.data.resolve(), given.out.resolve()
    tables = {"structures": table(HEADER, [row(name, data, out) for name in given.runs])}
    if given.speed:
        rows = [speed_row(name, out) for name in given.runs if name in DATA_SETS]
        tables["structures, speed"] = table(["model", *interfaces.WAYS, LABEL, "nnU-Net", "× nnU-Net"], rows)
    print(*tables.values(), sep="\n")
    if given.page:
        publish(given.page, "structures", tables["structures"])


if __name__ == "__main__":
    main()
