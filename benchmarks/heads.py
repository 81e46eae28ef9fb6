"""Strip a head beside brainextractor, and compare the tissue masks under each strip. Run it on an idle machine.

python -m benchmarks.heads HEAD REFERENCE_MASK --brainextractor .venv-peer/bin/brainextractor
"""

import argparse
import time
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fedpipeline
from benchmarks.process import measure
from fedpipeline.io.volume import read_volume, write_volume
from fedpipeline.preprocessing.brain_extraction import find_brain
from fedpipeline.tasks import TISSUE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--brainextractor", type=Path, required=True)
    given = parser.parse_args()
    head, started = read_volume(given.head), time.perf_counter()
    strips = {"ours": find_brain(head, TISSUE).mask}
    seconds = {"ours": time.perf_counter() - started}  # with the import of SciPy and the loading of the network
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seconds["brainextractor"] = measure(given.brainextractor, given.head, folder / "peer.nii").seconds
        strips["brainextractor"] = read_volume(folder / "peer.nii").voxels > 0
        strips["reference"] = read_volume(given.reference).voxels > 0
        masks = {}
        for name, strip in strips.items():
            write_volume(replace(head, voxels=head.voxels * strip, path=folder / f"{name}.nii"))
            fedpipeline.segment(folder / f"{name}.nii", folder / f"{name}_dseg.nii")
            masks[name] = read_volume(folder / f"{name}_dseg.nii").voxels

    from fedpipeline.reporting.metrics import overlap_scores  # it brings MONAI, which must not burden the timing

    for name, spent in seconds.items():
        print(f"{name}: Dice {overlap_scores(strips[name], strips['reference'])['dice']:.3f} in {spent:.1f} s")
    for pair in combinations(masks, 2):
        for tissue in ("gm", "wm"):
            first, second = (masks[name] == TISSUE.values[tissue] for name in pair)
            change = np.count_nonzero(second) / np.count_nonzero(first) - 1
            print(f"{' and '.join(pair)}, {tissue}: Dice {overlap_scores(first, second)['dice']:.3f}, {change:+.1%}")


if __name__ == "__main__":
    main()
