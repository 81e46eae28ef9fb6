"""The tables of `benchmarks.compare` that need training: accuracy, its cost, and where the time goes."""

import json
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarks.ledger import Ledger
from benchmarks.page import spread, table
from benchmarks.peers import Peers
from benchmarks.process import Cost, measure
from fedpipeline.machine import cores
from fedpipeline.tasks import TISSUE

ARMS = ("federated", "pooled")
SHORT_ROUNDS = 35
LONG_ROUNDS = 260
TISSUES = tuple(map(TISSUE.title, TISSUE.classes))


@dataclass(frozen=True)
class Training:
    shared: Path
    out: Path
    ledger: Ledger

    def short(self, seeds: Sequence[int]) -> str:
        """Runs of one thread each, side by side, beside the yardstick's long run."""
        with ThreadPoolExecutor(cores()) as pool:
            peer = pool.submit(self.ledger.cost, "yardstick", partial(Peers(self.out).yardstick, self.shared))
            jobs = {
                (arm, seed): pool.submit(self._run, arm, SHORT_ROUNDS, seed, threads=1)
                for seed in seeds
                for arm in ARMS
            }
        seconds, *dice = re.findall(r"[\d.]+", peer.result().printed)
        rows = [["the yardstick's long run", *dice, seconds, "1", ""]]
        for arm in ARMS:
            costs = [jobs[arm, seed].result() for seed in seeds]
            scores = zip(*(json.loads(cost.printed)["dice"] for cost in costs), strict=True)
            ours = mean(cost.cpu_seconds for cost in costs)
            cells = [spread(each, 4) for each in scores]
            outside = f"{mean(map(_outside, costs)):.0%}"
            rows.append([f"{arm}, {SHORT_ROUNDS} rounds", *cells, f"{ours:.0f}", f"{ours / int(seconds):.2f}", outside])
        return table(["run", *TISSUES, "CPU-seconds", "of the yardstick's", "outside the passes"], rows)

    def long(self) -> str:
        cost, run = (
            self._run("federated", LONG_ROUNDS, 0, threads=min(cores(), 3)),
            self._folder("federated", LONG_ROUNDS, 0),
        )
        oasis = json.loads(self.ledger.cost("oasis", partial(self._score, run, self.shared / "data/oasis")).printed)
        first = [
            site["federated"]["threshnet"] for site in json.loads((run / "metrics.json").read_bytes())["sites"].values()
        ]
        rows = {
            "IBSR 11, 13, 17": json.loads(cost.printed)["dice"],
            "the same, by ThreshNet only": [mean(site[f"dice_{name}"] for site in first) for name in TISSUE.classes],
            "the same, by the best possible thresholds": [
                mean(site[f"best_dice_{name}"] for site in first) for name in TISSUE.classes
            ],
            "four OASIS brains": [oasis["mean"][name]["dice"] for name in TISSUES],
            "the lowest of those four": [
                min(case[name]["dice"] for case in oasis["cases"].values()) for name in TISSUES
            ],
        }
        count = partial(measure, sys.executable, "-m", "benchmarks.flops", run)
        counted = self.ledger.cost("flops", partial(count, self.out / "inputs/cases/ibsr/t1.nii.gz"))
        flop = json.loads(counted.printed.splitlines()[-1])  # MONAI logs before it
        training, network = flop["training"] / cost.seconds, flop["scan"] / flop["network_seconds"]
        return (
            table(["subjects", *TISSUES], ([name, *(f"{d:.4f}" for d in dice)] for name, dice in rows.items()))
            + f"\nIts {LONG_ROUNDS} rounds take {cost.seconds / 60:.0f} minutes, {cost.cpu_seconds:,.0f} CPU-seconds "
            f"and {cost.peak_mib:,.0f} MiB, with {_outside(cost):.1%} of the time outside the passes.\n"
            f"A large matrix product peaks at {flop['peak'] / 1e9:.0f} GFLOP/s here. The whole run reaches "
            f"{training / flop['peak']:.0%} of that, and the network in `segment` {network / flop['peak']:.0%}.\n"
        )

    def _run(self, arm: str, rounds: int, seed: int, *, threads: int) -> Cost:
        options = "--rounds", rounds, "--seed", seed, "--threads", threads, "--out", self._folder(arm, rounds, seed)
        run = partial(measure, sys.executable, "-m", "benchmarks.passes", self._file(arm), *options)
        return self.ledger.cost(f"{arm}, {rounds} rounds, seed {seed}", run)

    def _file(self, arm: str) -> Path:
        return self.out / f"inputs/ibsr/{arm}.yaml"

    def _folder(self, arm: str, rounds: int, seed: int) -> Path:
        return self.out / f"runs/{arm}-{rounds}-{seed}"

    def _score(self, run: Path, site: Path) -> Cost:
        with TemporaryDirectory() as masks:
            measure(sys.executable, "-m", "fedpipeline", "segment", site, "--model", run, "--out", masks)
            return measure(sys.executable, "-m", "fedpipeline", "evaluate", masks, site, "--json")


def _outside(cost: Cost) -> float:
    """The share of a whole process's CPU time that is not training's forward and backward passes."""
    return float(1 - json.loads(cost.printed)["pass_seconds"] / cost.cpu_seconds)
