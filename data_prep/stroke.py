"""Turn a public lesion set into three sites and three folds.

    python data_prep/stroke.py spes|isles2022|bonbid DOWNLOAD OUT

OUT gets `sites/` and `fold-1.yaml` to `fold-3.yaml`. Each fold splits every site 6:2:2. Its file lists the
subjects for training and validation; the others are its test subjects, and no two folds share one.
"""

import argparse
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from fedpipeline.datasets.cases import Case
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.errors import InputError
from fedpipeline.io.labels import read_label
from fedpipeline.io.volume import image_suffix, read_volume, write_volume
from fedpipeline.tasks import Task, task_named

TASKS = {
    "spes": task_named(
        "stroke", channels=dict.fromkeys(["dwi", "tmax", "ttp"]), classes=["penumbra", "core"], rule="tmax > 6"
    ),
    "isles2022": task_named("stroke", channels=dict.fromkeys(["dwi", "adc"]), classes=["lesion"], rule="adc < 0.62"),
    "bonbid": task_named(
        "stroke",
        channels={"adc": "*ADC_ss.mha", "z_adc": "Zmap_*.mha"},
        label="*_lesion.mha",
        classes=["lesion"],
        rule="z_adc < -2",
    ),
}
FOLDS = ((0, 1), (2, 3), (4, 0))  # the fifth of each site that a fold tests on, and the one that it validates on
SLICE_MM = (2.5, 5.5)  # the borders between BONBID-HIE's protocols


def deal(dataset: str, cases: Sequence[Case], task: Task) -> dict[str, list[Case]]:
    """BONBID-HIE goes to sites by protocol, the others at random. Either way each site's order is shuffled."""
    shuffled = [cases[index] for index in np.random.default_rng(0).permutation(len(cases)).tolist()]
    places = [number % 3 for number in range(len(cases))]
    if dataset == "bonbid":
        places = np.digitize([read_volume(case.scans(task)[0]).spacing.max() for case in shuffled], SLICE_MM).tolist()
    return {
        f"site{n + 1}": [c for c, place in zip(shuffled, places, strict=True) if place == n]
        for n in sorted(set(places))
    }


def copy_case(case: Case, task: Task, folder: Path) -> None:
    """Copy a case's files under names that need no pattern."""
    label = case.label(task)
    files = dict(zip(task.channels, case.scans(task), strict=True)) | (
        label if isinstance(label, dict) else {"seg": label}
    )
    folder.mkdir(parents=True)
    for ending, source in files.items():
        if isinstance(source, Path):
            shutil.copyfile(source, folder / f"{case.name}_{ending}{image_suffix(source)}")
        else:
            write_volume(replace(read_volume(source), path=folder / f"{case.name}_{ending}.nii.gz"))


def fold(sites: Mapping[str, Sequence[Case]], test: int, validate: int) -> dict[str, object]:
    """A site of fewer than three subjects may have to train on all of them."""
    entries: dict[str, object] = {}
    for site, cases in sites.items():
        names = {case.name: number % 5 for number, case in enumerate(cases)}
        train = sorted(name for name, fifth in names.items() if fifth not in (test, validate))
        held = sorted(name for name, fifth in names.items() if fifth == validate and train)
        entries[site] = {"path": f"sites/{site}", "train": train or sorted(names), "validate": held}
    return entries


def prepare(dataset: str, download: Path, out: Path) -> None:
    task = TASKS[dataset]
    cases = [case for case in find_cases(download, task) if case.labelled and case.scanned(task)]
    if not cases:
        raise InputError(f"{download} holds no labelled {dataset} case. Check the path.")
    labels = [case.label(task) for case in cases]
    if dataset == "spes" and all(isinstance(path, Path) and read_label(path).voxels.max() < 2 for path in labels):
        print("These labels have one class, the perfusion lesion, so core and penumbra cannot be told apart.")
        task = replace(task, classes=["lesion"])
    sites = deal(dataset, cases, task)
    for site, members in sites.items():
        for case in members:
            copy_case(case, task, folder := out / "sites" / site / case.name)
            if dataset == "spes":  # its Tmax is in tenths of a second
                (folder / f"{case.name}_tmax.json").write_text('{"Units": "ds"}\n', encoding="utf-8")
    settings = {
        "format": 1,
        "task": "stroke",
        "channels": list(task.channels),
        "classes": task.classes,
        "rule": task.rule,
    }
    for number, fifths in enumerate(FOLDS, 1):
        text = yaml.safe_dump(settings | {"sites": fold(sites, *fifths)}, sort_keys=False, default_flow_style=None)
        (out / f"fold-{number}.yaml").write_text(text, encoding="utf-8")
        print(out / f"fold-{number}.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=TASKS)
    parser.add_argument("download", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if arguments.out.exists() and any(arguments.out.iterdir()):
        parser.error(f"{arguments.out} is not empty. Give a new folder.")
    try:
        prepare(arguments.dataset, arguments.download, arguments.out)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
