"""Measure fedpipeline beside its peers, and write the tables of docs/results.md. Run it on an idle Linux machine.

python -m benchmarks.compare SHARED OUT [--tables NAME...] [--seeds N...]

SHARED holds `yardstick.py`, and `data` with `ibsr18`, `oasis`, `isles2022` and `odd`. OUT gets the peers'
environments, the runs and every measurement. Repeat the command to resume. Delete a file in OUT/measured to take that
measurement again.
"""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.ledger import Ledger
from benchmarks.page import publish
from benchmarks.speed import Speed
from benchmarks.training import Training

PAGE = Path(__file__).parent.parent / "docs/results.md"
TABLES = ("shipped", "long", "short", "segmenting", "many", "others")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the short runs")
    given = parser.parse_args()
    shared, out = given.shared.resolve(), given.out.resolve()
    if not (ready := out / "inputs/ready").exists():
        shutil.rmtree(ready.parent, ignore_errors=True)
        subprocess.run([sys.executable, "-m", "benchmarks.inputs", shared / "data", ready.parent], check=True)
        ready.touch()
    ledger = Ledger(out / "measured")
    training, speed = Training(shared, out, ledger), Speed(out, ledger)
    short = partial(training.short, given.seeds)
    makers: list[Callable[[], str]] = [speed.shipped, training.long, short]
    makers += [speed.segmenting, speed.many, speed.others]
    for name, make in zip(TABLES, makers, strict=True):
        if name in given.tables:
            print(table := make(), flush=True)
            publish(PAGE, name, table)


if __name__ == "__main__":
    main()
