"""Turn an IBSR download into sites and federation files.

    python data_prep/ibsr.py DOWNLOAD OUT

It takes NITRC's names (`IBSR_01_ana_strip`, `IBSR_01_segTRI_ana`) and the short ones (`IBSR_01`, `IBSR_01_seg`).
OUT gets `scanners.yaml`, `10-4-4.yaml` and `6-6-6.yaml`, each with a folder of three sites.
"""

import argparse
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import yaml

from fedpipeline.errors import InputError

SCAN_ENDINGS = ("_ana_strip", "")
LABEL_ENDINGS = ("_segTRI_ana", "_seg")
# In-plane voxels of 0.94, 1.00 and 0.84 mm.
SCANNERS = {"a": (1, 2, 3, 4, 5, 6, 13, 14), "b": (7, 8, 9, 10, 11, 12), "c": (15, 16, 17, 18)}
# The subjects that published work on IBSR validates on.
VALIDATION = (11, 12, 13, 14, 17)
PARTITIONS = {"10-4-4": (10, 4, 4), "6-6-6": (6, 6, 6)}

Files = Mapping[int, tuple[Path, Path]]


def find_subjects(download: Path) -> Files:
    """The scan and the tissue label of each subject that has both."""
    files: dict[int, dict[str, Path]] = defaultdict(dict)
    for path in sorted(download.rglob("IBSR_*")):
        if match := re.fullmatch(r"IBSR_(\d\d)(\w*)\.nii(\.gz)?", path.name):
            files[int(match[1])][match[2]] = path
    subjects = {}
    for number, endings in sorted(files.items()):
        scans, labels = ([endings[e] for e in wanted if e in endings] for wanted in (SCAN_ENDINGS, LABEL_ENDINGS))
        if scans and labels:
            subjects[number] = scans[0], labels[0]
        else:
            print(f"Skipping IBSR_{number:02}: it has no {'label' if scans else 'stripped scan'}.", file=sys.stderr)
    if len(subjects) < 3:
        raise InputError(
            f"{download} holds {len(subjects)} labelled IBSR subjects; three sites need 3. Check the path."
        )
    return subjects


def scaled(ratio: Sequence[int], total: int) -> list[int]:
    """Share `total` subjects out in this ratio, as nearly as leaves every site at least one."""
    sizes = np.ones(len(ratio), int)
    while sizes.sum() < total:
        sizes[np.argmax(np.multiply(ratio, total) / sum(ratio) - sizes)] += 1
    return [int(size) for size in sizes]


def partition(numbers: Sequence[int], ratio: Sequence[int]) -> dict[str, list[int]]:
    """Deal the subjects out at random, as the paper does, after giving the sites the validation ones in turn."""
    sizes, random = scaled(ratio, len(numbers)), np.random.default_rng(0)
    order = sorted(random.permutation(numbers).tolist(), key=lambda number: number not in VALIDATION)
    # A site's last seat comes last, so that it has a subject to train on.
    seats = sorted((seat == size - 1, seat, site) for site, size in enumerate(sizes) for seat in range(size))
    return {
        f"site{site + 1}": sorted(number for number, (*_, owner) in zip(order, seats, strict=True) if owner == site)
        for site in range(len(sizes))
    }


def write_federation(out: Path, name: str, sites: Mapping[str, Sequence[int]], files: Files) -> Path:
    entries = {}
    for site, numbers in sites.items():
        for number in numbers:
            folder = out / name / site / f"IBSR_{number:02}"
            folder.mkdir(parents=True, exist_ok=True)
            for source, ending in zip(files[number], ("", "_seg"), strict=True):
                shutil.copyfile(source, folder / f"{folder.name}{ending}{''.join(source.suffixes)}")
        if train := [f"IBSR_{number:02}" for number in numbers if number not in VALIDATION]:
            validate = [f"IBSR_{number:02}" for number in numbers if number in VALIDATION]
            entries[site] = {"path": f"{name}/{site}", "train": train, "validate": validate}
    file = out / f"{name}.yaml"
    content = {"format": 1, "task": "tissue", "sites": entries}
    file.write_text(yaml.safe_dump(content, sort_keys=False, default_flow_style=None), encoding="utf-8")
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("download", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if arguments.out.exists() and any(arguments.out.iterdir()):
        parser.error(f"{arguments.out} is not empty. Give a new folder.")
    try:
        files = find_subjects(arguments.download)
    except InputError as error:
        parser.error(str(error))
    federations = {"scanners": {site: [n for n in numbers if n in files] for site, numbers in SCANNERS.items()}}
    federations |= {name: partition(list(files), ratio) for name, ratio in PARTITIONS.items()}
    for name, sites in federations.items():
        print(write_federation(arguments.out, name, sites, files))


if __name__ == "__main__":
    main()
