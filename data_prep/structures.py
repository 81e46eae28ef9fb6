"""Turn a public set of brain structures into three sites and a test set.

    python data_prep/structures.py miccai|hippocampus DOWNLOAD OUT

`miccai` takes the MICCAI 2012 multi-atlas scans, in `train/` and `test/`, and writes three federations: `all.yaml` with
27 structures, `partial.yaml`, whose sites have each drawn two pairs of their own, and `pairs.yaml`, whose sites have
all drawn those six pairs. `hippocampus` takes the Decathlon's task 4, keeps every fifth case out, and writes
`hippocampus.yaml`. Beside each federation, `<name>-test.yaml` gives `fedpipeline evaluate` the test set's labels.
"""

import argparse
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from fedpipeline.datasets.cases import Case
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.errors import InputError
from fedpipeline.io.volume import image_suffix, path_of
from fedpipeline.tasks import CUSTOM

Labels = dict[str, list[int]]
SITES = ("site1", "site2", "site3")
PAIRS = {  # Neuromorphometrics' values on the left and on the right
    "cerebral_white_matter": ([45], [44]),
    "cerebral_cortex": (list(range(101, 208, 2)), list(range(100, 208, 2))),
    "lateral_ventricle": ([52], [51]),
    "cerebellar_white_matter": ([41], [40]),
    "cerebellar_cortex": ([39], [38]),
    "thalamus": ([60], [59]),
    "caudate": ([37], [36]),
    "putamen": ([58], [57]),
    "pallidum": ([56], [55]),
    "hippocampus": ([48], [47]),
    "amygdala": ([32], [31]),
    "ventral_dc": ([62], [61]),
}
MIDLINE = {"third_ventricle": [4], "fourth_ventricle": [11], "brainstem": [35]}
OWN_PAIRS = (("hippocampus", "amygdala"), ("lateral_ventricle", "caudate"), ("thalamus", "putamen"))


def labels_of(pairs: Sequence[str]) -> Labels:
    return {f"{side}_{name}": PAIRS[name][number] for name in pairs for number, side in enumerate(("left", "right"))}


def labelled_cases(folder: Path) -> list[Case]:
    if not (cases := [case for case in find_cases(folder, CUSTOM) if case.labelled and case.scanned(CUSTOM)]):
        raise InputError(f"{folder} holds no labelled T1. Check the path.")
    return cases


def copy_cases(train: Sequence[Case], test: Sequence[Case], out: Path) -> None:
    """Deal the training cases to the sites in turn."""
    folders = {site: train[number :: len(SITES)] for number, site in enumerate(SITES)} | {"test": test}
    for name, cases in folders.items():
        for case in cases:
            (folder := out / name / case.name).mkdir(parents=True)
            for ending, role in (("T1w", "t1"), ("seg", "label")):
                source = path_of(case.files[role][0])
                shutil.copyfile(source, folder / f"{case.name}_{ending}{image_suffix(source)}")


def write_federation(out: Path, name: str, labels: Labels, own: Sequence[Labels] | None = None) -> None:
    """A federation of the `labels`' classes, whose sites have drawn all of them or else their `own`."""
    drawn: Mapping[str, Labels] = dict(zip(SITES, own or [labels] * len(SITES), strict=True))
    for file, sites in ((f"{name}.yaml", drawn), (f"{name}-test.yaml", {"test": labels})):
        entries = {
            site: {"path": site, "validate": [], "labels": {**each, "background": "other"}}
            for site, each in sites.items()
        }
        content = {"task": "custom", "channels": ["t1"], "classes": list(labels), "sites": entries}
        (out / file).write_text(yaml.safe_dump(content, sort_keys=False, default_flow_style=None), encoding="utf-8")
    print(out / f"{name}.yaml")


def prepare(dataset: str, download: Path, out: Path) -> None:
    if dataset == "hippocampus":
        cases = labelled_cases(download)
        copy_cases([case for number, case in enumerate(cases) if number % 5], cases[::5], out)
        write_federation(out, "hippocampus", {"anterior": [1], "posterior": [2]})
        return
    copy_cases(labelled_cases(download / "train"), labelled_cases(download / "test"), out)
    six_pairs = labels_of([name for names in OWN_PAIRS for name in names])
    write_federation(out, "all", labels_of(list(PAIRS)) | MIDLINE)
    write_federation(out, "pairs", six_pairs)
    write_federation(out, "partial", six_pairs, [labels_of(names) for names in OWN_PAIRS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=["miccai", "hippocampus"])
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
