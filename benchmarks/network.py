"""What a round costs on each transport, as sites are added. Run it on an idle machine.

python -m benchmarks.network FILE OUT --embedded 3 10 30 --networked 3 6 12

The file's sites are repeated to reach each number. Over a network, a round's `overhead` is its time less that of its
slowest site's own work: all that encoding, TLS, waiting and averaging add.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from statistics import mean, median

import yaml

from benchmarks.parties import free_port
from benchmarks.process import Cost, measure
from fedpipeline.reporting.summary import site_dice
from fedpipeline.runs.settings_file import read_file

COMMAND = (sys.executable, "-m", "fedpipeline")


def with_sites(file: Path, count: int, copy: Path) -> Path:
    content = read_file(file)
    repeated = zip(range(count), cycle(content["sites"].items()))
    sites = {name if number < len(content["sites"]) else f"{name}-{number}": site for number, (name, site) in repeated}
    copy.write_text(yaml.safe_dump(json.loads(json.dumps(content | {"sites": sites}, default=str))))
    return copy


def over_network(file: Path, run: Path) -> Cost:
    """The server's cost."""
    kits = run.with_suffix(".kits")
    measure(*COMMAND, "provision", file, "--host", "localhost", "--port", free_port(), "--out", kits)
    sites = [kit for kit in kits.glob("[!.]*") if kit.name != "server"]
    with ThreadPoolExecutor(len(sites)) as pool:
        joins = [
            pool.submit(measure, *COMMAND, "join", kit, "--threads", 1, "--out", run.with_suffix(f".{kit.name}"))
            for kit in sites
        ]
        cost = measure(*COMMAND, "serve", kits / "server", "--out", run)
        for join in joins:
            join.result()
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("out", type=Path)
    for transport in ("embedded", "networked"):
        parser.add_argument(f"--{transport}", type=int, nargs="*", default=[], metavar="SITES")
    given = parser.parse_args()
    given.out.mkdir(parents=True)
    print("| transport | sites | s a round | overhead s | MB up a site | server MiB | Dice |\n" + "| --- " * 7 + "|")
    for transport, count in [(each, count) for each in ("embedded", "networked") for count in getattr(given, each)]:
        run = given.out / f"{transport}-{count}"
        file, remote = with_sites(given.file, count, run.with_suffix(".yaml")), transport == "networked"
        cost = over_network(file, run) if remote else measure(*COMMAND, "run-federation", file, "--out", run)
        metrics = json.loads((run / "metrics.json").read_bytes())
        rounds = metrics["rounds"][1:]  # round 0 also builds the sites
        seconds = median(each["seconds"] for each in rounds)
        overhead = median(each["seconds"] - max(site["seconds"] for site in each["sites"].values()) for each in rounds)
        sent = next(iter(rounds[-1]["sites"].values()))["bytes_up"] / 1e6
        rows = [dice["federated"] for site in metrics["sites"].values() if (dice := site_dice(metrics, site))]
        dice = (
            " / ".join(f"{mean(column):.4f}" for column in zip(*rows, strict=True))
            + " (simulated)" * metrics["simulated"]
        )
        cells = [
            transport,
            count,
            f"{seconds:.2f}",
            f"{overhead:.2f}" * remote,
            f"{sent:.1f}",
            f"{cost.peak_mib:.0f}",
            dice,
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
