"""How time and memory grow with the number of cases. Run it on an idle machine.

python -m benchmarks.cases SCAN LABEL --counts 10 100
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.process import measure
from fedpipeline.imaging.volume import read_volume, write_volume


def make_site(scan: Path, label: Path, folder: Path, count: int) -> Path:
    """Copies of one subject, each with a contrast of its own so that none is taken for another."""
    image = read_volume(scan)
    for number in range(count):
        voxels = np.ceil(1000 * (image.voxels / np.float32(image.voxels.max())) ** (1 + number / 100)).astype(np.int16)
        write_volume(replace(image, voxels=voxels, path=folder / f"{number}_T1w.nii.gz"))
        (folder / f"{number}_seg.nii.gz").symlink_to(label.resolve())
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("label", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[10, 100])
    given = parser.parse_args()
    print("| command | cases | seconds | peak MiB |\n| --- | --- | --- | --- |")
    for count in given.counts:
        with TemporaryDirectory() as out:
            site = make_site(given.scan, given.label, Path(out, "site"), count)
            for command in (
                ["check", site],
                ["segment", site, "--out", Path(out, "masks")],
                ["run-federation", "--site", f"a={site}", "--rounds", 2, "--out", Path(out, "run")],
            ):
                cost = measure(sys.executable, "-m", "fedpipeline", *command)
                print(f"| `{command[0]}` | {count} | {cost.seconds:.1f} | {cost.peak_mib:.0f} |", flush=True)


if __name__ == "__main__":
    main()
