"""What matching costs and what it gains.

python -m benchmarks.matching                       # time it on three `paper` networks
python -m benchmarks.matching bonbid DOWNLOAD OUT   # also join models that the sites trained apart
"""

import argparse
import time
from pathlib import Path
from statistics import mean

from benchmarks.folds import Fold, folds_of
from fedpipeline.federation.alignment import merge
from fedpipeline.federation.matching import match
from fedpipeline.networks import SUMNet
from fedpipeline.training.bundle import Bundle

JOINS: dict[str, dict[str, object]] = {
    "plain mean": {"strategy": "fedavg", "weighted": False},
    "matched, fixed width": {"strategy": "matched", "matching": "fixed"},
    "matched, growing": {"strategy": "matched", "matching": "growing"},
}


def time_matching() -> None:
    networks = [Bundle.shipped("sumnet_fantom", "paper").network(seed) for seed in range(3)]
    assert isinstance(networks[0], SUMNet)
    layers, models = networks[0].layers, [network.state_dict() for network in networks]
    for grow in (False, True):
        started = time.perf_counter()
        merge(layers, dict(enumerate(models)), match(layers, models, grow=grow))
        print(f"{'growing' if grow else 'fixed width'}: {time.perf_counter() - started:.1f} s for three networks")


def join(fold: Fold) -> None:
    sites = fold.settings["sites"]
    runs = {
        f"{name} alone": fold.train(f"{name}-alone", {"seed": seed, "rounds": 15, "sites": {name: site}})
        for seed, (name, site) in enumerate(sites.items())
    }
    bringing = {name: site | {"start_from": str(runs[f"{name} alone"].resolve())} for name, site in sites.items()}
    for rounds in (1, 3):
        for number, (name, settings) in enumerate(JOINS.items()):
            changes = settings | {"rounds": rounds, "first_epochs": 1, "sites": bringing}
            runs[f"{name}, round {rounds}"] = fold.train(f"join-{number}-{rounds}", changes)
    for name, run in runs.items():
        dice = mean(scores["dice"] for case in fold.score(run).values() for scores in case.values())
        print(f"| {name} | {dice:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", nargs="?", help="as data_prep/stroke.py names it")
    parser.add_argument("download", nargs="?", type=Path)
    parser.add_argument("out", nargs="?", type=Path)
    arguments = parser.parse_args()
    if arguments.dataset and not arguments.out:
        parser.error("a data set needs DOWNLOAD and OUT")
    time_matching()
    if arguments.dataset:
        join(folds_of(arguments.dataset, arguments.download, arguments.out)[0])


if __name__ == "__main__":
    main()
