"""Whether the shipped model's volumes hold on old, ill and clinical brains. No scan here was trained on.

python -m benchmarks.clinic DATA [--model RUN] [--only structures ...] [--page docs/results.md]
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np

import fedpipeline
from benchmarks.alterations import Scan, in_thick_slices, shaded, turned, with_atrophy, with_lesions, with_ventricles
from benchmarks.page import publish, table
from data_prep.structures import MIDLINE, PAIRS, labels_of
from fedpipeline.inference.outputs import Segmentation
from fedpipeline.tasks import SHIPPED_TASK

Row = tuple[str, str, str]
LABELS = labels_of(list(PAIRS)) | MIDLINE
CORTICES = [name for name in LABELS if name.endswith("cortex")]
RESCANS = (("1004", "1024"), ("1005", "1025"))
LJUBLJANA = {"ce-gd_T1w": ("t1c", "after contrast"), "T2w": ("t2", "on T2"), "FLAIR": ("flair", "on FLAIR")}
HEAD = "odd/studyforrest_oblique_2x_downsampled.nii.gz"


def dice(first: np.ndarray, second: np.ndarray) -> float:
    return float(2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second)))


def mask_of(result: Segmentation, *, structures: bool = False) -> np.ndarray:
    image = result.structures if structures else result.image
    assert image, result.problem
    return np.asarray(image.dataobj)


def spread(values: list[float]) -> str:
    return f"{np.ptp(values) / mean(values):.1%}"


def change(after: Segmentation, before: Segmentation, *names: str) -> str:
    return " / ".join(f"{after.volumes[name] / before.volumes[name] - 1:+.1%}" for name in names)


@dataclass(frozen=True)
class Clinic:
    """Each public method yields rows of a test, its target and what was measured."""

    data: Path
    model: Path | None

    def _segmented(self, scan: Scan) -> Segmentation:
        return fedpipeline.segment({scan.sequence: scan.image}, model=self.model)[0]

    @cache  # noqa: B019
    def _miccai(self, name: str) -> tuple[Scan, np.ndarray, Segmentation]:
        scan, label = (Scan.read(self.data / f"miccai2012/test/{name}/{name}_{end}.nii.gz") for end in ("T1w", "seg"))
        tissues = np.zeros(256, np.uint8)
        for structure, values in (LABELS | {"third_ventricle": [4, 49, 50]}).items():
            tissues[values] = SHIPPED_TASK.tissue_channels[1 + SHIPPED_TASK.classes.index(structure)]
        scan = replace(scan, tissues=tissues[label.voxels.astype(int)])
        return scan, label.voxels.astype(int), self._segmented(scan)

    def _ibsr(self, number: int) -> Scan:
        stem = self.data / f"ibsr18/IBSR_{number}/IBSR_{number}"
        return replace(Scan.read(Path(f"{stem}.nii.gz")), tissues=Scan.read(Path(f"{stem}_seg.nii.gz")).voxels.round())

    def structures(self) -> Iterator[Row]:
        scores: dict[str, list[float]] = {name: [] for name in LABELS if name not in CORTICES}
        for folder in sorted((self.data / "miccai2012/test").iterdir()):
            _, label, result = self._miccai(folder.name)
            marked = (label > 0) | ((mask := mask_of(result, structures=True)) > 0)
            label, mask = label[marked], mask[marked]
            for name, each in scores.items():
                each.append(dice(mask == SHIPPED_TASK.values[name], label == LABELS[name][0]))
        hippocampus = mean(scores["left_hippocampus"] + scores["right_hippocampus"])
        yield "MICCAI `test/`, Dice of 23 structures", "0.89", f"{mean(map(mean, scores.values())):.4f}"
        yield "the same, hippocampus", "0.87", f"{hippocampus:.4f}"
        for names, target in ((["gm"], "1%"), (["wm"], "1%"), (["left_hippocampus", "right_hippocampus"], "2%")):
            pairs = ([sum(self._miccai(each)[2].volumes[n] for n in names) for each in pair] for pair in RESCANS)
            title = SHIPPED_TASK.title(names[0]).removeprefix("left ")
            yield f"two people scanned twice, {title}", target, ", ".join(map(spread, pairs))

    def atrophy(self) -> Iterator[Row]:
        cortex = [value for name in CORTICES if "cerebral" in name for value in LABELS[name]]
        scans = [(scan, np.isin(label, cortex)) for scan, label, _ in map(self._miccai, ("1104", "1119"))]
        scans += [(scan := self._ibsr(11), scan.where(2) & (scan.mm_from(scan.where(3)) < 5))]
        grey = [[self._segmented(each).volumes["gm"] for each in (s, with_atrophy(s, part, 70))] for s, part in scans]
        falls = ", ".join(f"{before - after:.0f}" for before, after in grey)
        yield "70 mL of cortex made CSF in three brains: fall of grey matter, mL", "55 to 85", falls

    def ventricles(self) -> Iterator[Row]:
        for title, scan in (("MICCAI 1110", self._miccai("1110")[0]), ("IBSR 11", self._ibsr(11))):
            errors = []
            for grown in (with_ventricles(scan, ml) for ml in (20, 50, 100, 150, 200)):
                true = np.count_nonzero(grown.tissues == 1) * grown.voxel_ml
                errors.append(f"{self._segmented(grown).volumes['ventricular_csf'] / true - 1:+.0%}")
            yield f"ventricles grown to 20, 50, 100, 150 and 200 mL, {title}", "10%", ", ".join(errors)

    def lesions(self) -> Iterator[Row]:
        for title, scan in (("MICCAI 1110", self._miccai("1110")[0]), ("IBSR 11", self._ibsr(11))):
            changed = change(self._segmented(with_lesions(scan, 8)), self._segmented(scan), "ventricular_csf", "gm")
            yield f"a dark band of 8 mm: ventricles / grey matter, {title}", "", changed

    def positions(self) -> Iterator[Row]:
        plain = self._segmented(head := Scan.read(self.data / HEAD))
        poses = [self._segmented(turned(head, *turn)) for turn in ((0, 30), (0, -30), (0, 15), (1, 20), (2, 20))]
        changes = ", ".join(change(each, plain, "whole_brain") for each in poses)
        yield "a head nods by 30°, −30° and 15°, leans and turns by 20°: whole brain", "1.5%", changes
        for title, altered in (("sixfold shading", shaded(head, 6)), ("slices of 4 mm", in_thick_slices(head, 3))):
            yield (
                f"that head with {title}: grey / white matter",
                "",
                change(self._segmented(altered), plain, "gm", "wm"),
            )

    def contrasts(self) -> Iterator[Row]:
        def tissues(subject: str, ending: str, sequence: str) -> np.ndarray:
            path = self.data / f"ljubljana/stripped/{subject}_{ending}.nii.gz"
            return mask_of(self._segmented(Scan.read(path, sequence)))

        plain = {subject: tissues(subject, "T1w", "t1") for subject in ("sub-07", "sub-19")}
        for ending, (sequence, title) in LJUBLJANA.items():
            pairs = [(tissues(subject, ending, sequence), mask) for subject, mask in plain.items()]
            scores = (" / ".join(f"{dice(a == value, b == value):.3f}" for value in (2, 3)) for a, b in pairs)
            target = "0.88" if sequence == "t1c" else "0.82"
            yield (
                f"Ljubljana, two patients: Dice of grey / white matter with the T1's, {title}",
                target,
                ", ".join(scores),
            )

    def heads(self) -> Iterator[Row]:
        results = fedpipeline.segment(sorted((self.data / "ljubljana/heads").iterdir()), model=self.model)
        volumes = [each.volumes.get("intracranial", np.nan) for each in results]
        yield "Ljubljana, six raw heads of one person: `ok`", "6", str(sum(not each.problem for each in results))
        yield "the same, intracranial volume", "3%", f"{spread(volumes)}: {min(volumes):,.0f} to {max(volumes):,.0f} mL"

    def other_scanners(self) -> Iterator[Row]:
        scores = []
        for scan in map(self._ibsr, (11, 13, 17)):
            assert scan.tissues is not None
            structures = mask_of(self._segmented(scan), structures=True)
            tissues = SHIPPED_TASK.in_tissues(structures)
            outer = structures == SHIPPED_TASK.values["outer_csf"]
            tissues[outer] = 2 * (scan.tissues[outer] > 0)
            scores.append([dice(tissues == value, scan.tissues == value) for value in (1, 2, 3)])
        means = " / ".join(f"{each:.3f}" for each in np.mean(scores, 0))
        yield "IBSR 11, 13 and 17, Dice of ventricles / grey matter with sulci / white matter", "", means

    def fine_tuning(self) -> Iterator[Row]:
        with TemporaryDirectory() as scratch:
            sites = {"ibsr": self.data / "ibsr18/IBSR_07"}
            run = fedpipeline.run_federation(sites=sites, start_from=self.model or "shipped", out=scratch)
            tuned = Clinic(self.data, run.path)
            title = "after fine-tuning on IBSR 07 alone"
            yield f"{title}, the same", "", next(tuned.other_scanners())[2]
            yield f"{title}, MICCAI's 23 structures", "", next(tuned.structures())[2]
            yield f"{title}, fall of grey matter with 70 mL of cortex, mL", "", next(tuned.atrophy())[2]


def main() -> None:
    tests: dict[str, Callable[[Clinic], Iterator[Row]]] = {k: v for k, v in vars(Clinic).items() if k[0] != "_"}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path, help="a run of `task: structures`, in place of the shipped model")
    parser.add_argument("--only", nargs="+", choices=tests, default=list(tests))
    parser.add_argument("--page", type=Path, help="also write the table into this page, such as docs/results.md")
    given = parser.parse_args()
    clinic = Clinic(given.data, given.model)
    print(text := table(["test", "target", "measured"], [row for name in given.only for row in tests[name](clinic)]))
    if given.page:
        publish(given.page, "clinic", text)


if __name__ == "__main__":
    main()
