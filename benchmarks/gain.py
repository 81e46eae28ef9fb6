"""What each of IBSR's three scanners gains by joining: Dice alone, federated and pooled.

python -m benchmarks.gain IBSR OUT
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import fedpipeline
from benchmarks.page import spread, table
from benchmarks.prepared import prepared
from benchmarks.study import Study, federation_file, options
from fedpipeline.federation.run_folder import RunFolder
from fedpipeline.tasks import title

ROUNDS = 35
ARMS = ("alone", "federated", "pooled")
Metrics = dict[str, Any]


def compare(settings: Mapping[str, Any], run: Path) -> Metrics:
    """The metrics of `run-federation --compare`, without those of each round."""
    if not RunFolder(run).is_over():
        fedpipeline.run_federation(federation_file(settings, run), compare=True, threads=1, out=run)
    return {key: value for key, value in RunFolder(run).metrics().items() if key in ("classes", "sites")}


def compared(study: Study, file: Path, seeds: Sequence[int]) -> list[Metrics]:
    jobs = {("sites", seed): partial(compare, study.settings(file, seed=seed)) for seed in seeds}
    return list(study.results(jobs).values())


def dice_of(run: Metrics, arm: str, sites: Sequence[str], bundle: str = "refiner") -> list[float]:
    """Each class's Dice, as a mean over these sites."""
    return [mean(run["sites"][site][arm][bundle][f"dice_{name}"] for site in sites) for name in run["classes"]]


def gain_table(runs: Sequence[Metrics]) -> str:
    counts = {name: site["train"] for name, site in runs[0]["sites"].items()}
    groups = {f"{name}, {count} subjects": [name] for name, count in counts.items()} | {"mean": list(counts)}
    rows = []
    for group, sites in groups.items():
        for arm in ARMS:
            dice = [dice_of(run, arm, sites) for run in runs]
            gains = [mean(each) - mean(dice_of(run, "alone", sites)) for each, run in zip(dice, runs, strict=True)]
            first = arm == ARMS[0]
            cells = map(spread, zip(*dice, strict=True))
            rows.append([group * first, arm, *cells, "" if first else spread(gains, sign="+")])
    return table(["site", "trained", *map(title, runs[0]["classes"]), "mean gain over alone"], rows)


def main() -> None:
    given = options(__doc__, rounds=ROUNDS).parse_args()
    study = Study.of(given)
    file = prepared(study.out / "data", "ibsr", given.download) / "scanners.yaml"
    study.show("gain", gain_table(compared(study, file, given.seeds)))


if __name__ == "__main__":
    main()
