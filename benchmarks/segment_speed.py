"""Time segmenting beside ANTs Atropos, from command to written mask. Run it on an idle machine.

python -m benchmarks.segment_speed SCAN... --ants-python .venv-ants/bin/python
"""

import argparse
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.process import Cost, measure
from fedpipeline.machine import shipped_bundle


def commands(scan: Path, ants_python: Path, out: Path) -> dict[str, list[object]]:
    mask, config = out / "mask.nii.gz", shipped_bundle("refiner") / "configs/inference.json"
    call = "import fedpipeline, sys; fedpipeline.segment(*sys.argv[1:])"
    bundle = [sys.executable, "-m", "monai.bundle", "run", "inference", "--config_file", config]
    return {
        "ANTs Atropos": [ants_python, Path(__file__).with_name("atropos.py"), scan, out / "atropos.nii.gz"],
        "`fedpipeline segment`": [Path(sys.executable).with_name("fedpipeline"), "segment", scan, "--out", mask],
        "Python": [sys.executable, "-c", call, scan, mask],
        "`monai.bundle run`": [*bundle, "--dataset_dir", scan, "--output_dir", out],
    }


def afresh(command: list[object], out: str) -> Cost:
    """A mask that is already there would be skipped."""
    for path in Path(out).iterdir():
        path.unlink()
    return measure(*command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument("--ants-python", type=Path, required=True, help="the Python of an environment with antspyx")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| scan | through | seconds | times faster than Atropos | peak MiB |\n| --- | --- | --- | --- | --- |")
    for scan in arguments.scans:
        with TemporaryDirectory() as out:
            ways = commands(scan, arguments.ants_python, Path(out))
            runs = [{way: afresh(command, out) for way, command in ways.items()} for _ in range(arguments.repeats)]
        seconds = {way: median(run[way].seconds for run in runs) for way in ways}
        for way in ways:
            ratio, peak = seconds["ANTs Atropos"] / seconds[way], max(run[way].peak_mib for run in runs)
            print(f"| {scan.name} | {way} | {seconds[way]:.2f} | {ratio:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
