"""Time `run-federation` and print its scores. Run it on an idle machine.

python -m benchmarks.federation --out RUN [FILE and other arguments of run-federation]
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import mean

from benchmarks.process import measure
from fedpipeline.reporting.summary import columns, site_dice


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    arguments, others = parser.parse_known_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists, and a resumed run would seem faster than it is.")
    cost = measure(sys.executable, "-m", "fedpipeline", "run-federation", *others, "--out", arguments.out)
    metrics = json.loads((arguments.out / "metrics.json").read_bytes())
    print(f"{cost.seconds:.0f} s, {cost.cpu_seconds:.0f} CPU-seconds, {cost.peak_mib:.0f} MiB")
    print(
        f"Dice of {' / '.join(columns(metrics).values())}, mean over sites" + " (simulated data)" * metrics["simulated"]
    )
    sites = [rows for site in metrics["sites"].values() if (rows := site_dice(metrics, site))]
    for label in sites[0] if sites else ():
        cells = zip(*(site[label] for site in sites), strict=True)
        print(f"{label}: {' / '.join(f'{mean(cell):.4f}' if None not in cell else '-' for cell in cells)}")


if __name__ == "__main__":
    main()
