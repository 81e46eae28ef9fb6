"""The quality check on damaged scans: how often a wrong mask is `ok`, and how often a good scan is flagged.

python -m benchmarks.damage DATA [--scans limits|held-out] [--page docs/results.md]

The truth is what the undamaged scan gives. The check's limits were set on the scans of `limits`, and those for noise
and motion then widened for one patient of `held-out`.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

import fedpipeline
from benchmarks.alterations import Scan, in_thick_slices, shaded, turned
from benchmarks.page import publish, table

Random = np.random.Generator
Alteration = Callable[[Scan, np.ndarray, Random], Scan]  # it also gets the brain's mask
WRONG = 0.05  # the share by which grey or white matter is off
SEQUENCES = {"ce-gd": "t1c", "T2w": "t2", "FLAIR": "flair"}
SCANS = {
    "limits": (
        *(f"ibsr18/IBSR_{n}/IBSR_{n}.nii.gz" for n in ("01", "06", "07", "16", "17")),
        *(f"miccai2012/test/{n}/*_T1w.nii.gz" for n in (1004, 1119)),
        *("ljubljana/stripped/sub-07_*[wR].nii.gz", "ljubljana/heads/*ses-1*", "odd/MNI152_T1_2mm.nii.gz"),
    ),
    "held-out": (
        *(f"ibsr18/IBSR_{n}/IBSR_{n}.nii.gz" for n in ("04", "08", 11, 13, 18)),
        *(f"miccai2012/test/{n}/*_T1w.nii.gz" for n in (1005, 1110, 1122)),
        *("ljubljana/stripped/sub-19_*[wR].nii.gz", "ljubljana/heads/*ses-2*", "odd/studyforrest_*.nii.gz"),
    ),
}


def _depths(scan: Scan, brain: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """How many mm each voxel lies from the brain's end in a direction."""
    axes = np.ogrid[tuple(map(slice, brain.shape))]
    along = sum(np.float32(each * mm * part) for each, mm, part in zip(axes, scan.spacing, direction, strict=True))
    return np.asarray(np.broadcast_to(along, brain.shape)[brain].max() - along)


def _any_side(random: Random) -> np.ndarray:
    return np.asarray(np.eye(3)[random.choice(3, p=[0.2, 0.2, 0.6])] * random.choice([-1, 1]))


def cut_off(scan: Scan, brain: np.ndarray, random: Random) -> Scan:
    blanked = _depths(scan, brain, _any_side(random)) < random.uniform(5, 50)
    return scan.having(scan.voxels[ndimage.find_objects(np.uint8(~blanked))[0]])


def blank_end(scan: Scan, brain: np.ndarray, random: Random) -> Scan:
    return scan.having(scan.voxels * (_depths(scan, brain, _any_side(random)) > random.uniform(5, 50)))


def oblique_cut(scan: Scan, brain: np.ndarray, random: Random) -> Scan:
    direction = _any_side(random) + random.normal(0, 0.3, 3)
    depths = _depths(scan, brain, direction / np.linalg.norm(direction))
    return scan.having(scan.voxels * (depths > random.uniform(10, 50)))


def blank_slices(scan: Scan, brain: np.ndarray, random: Random) -> Scan:
    depths = _depths(scan, brain, _any_side(random)) - random.uniform(25, 100)
    return scan.having(scan.voxels * ((depths < 0) | (depths > random.uniform(4, 15))))


def holes(scan: Scan, brain: np.ndarray, random: Random) -> Scan:
    voxels, count = scan.voxels.copy(), random.integers(1, 5)
    for centre in random.choice(np.argwhere(ndimage.binary_erosion(brain[::4, ::4, ::4], iterations=2)) * 4, count):
        offsets = zip(np.ogrid[tuple(map(slice, brain.shape))], centre, scan.spacing, strict=True)
        voxels[sum(((each - at) * mm) ** 2 for each, at, mm in offsets) < random.uniform(8, 26) ** 2] = 0
    return scan.having(voxels)


def turned_header(scan: Scan, brain: np.ndarray, random: Random) -> Scan:
    while np.array_equal((turn := np.eye(3)[random.permutation(3)] * random.choice([-1, 1], 3))[1:], np.eye(3)[1:]):
        pass  # left and right cannot be told apart
    return Scan(scan.voxels, nib.affines.from_matvec(turn) @ scan.affine, None, scan.sequence)


def _noisy(scan: Scan, brain: np.ndarray, random: Random, share: float) -> Scan:
    real, imaginary = share * np.median(scan.voxels[brain]) * random.standard_normal((2, *brain.shape), np.float32)
    return scan.having(np.hypot(scan.voxels + real, imaginary) * (scan.voxels != 0))


def noise(scan: Scan, brain: np.ndarray, random: Random) -> Scan:
    return _noisy(scan, brain, random, random.uniform(0.08, 0.4))


def motion(scan: Scan, brain: np.ndarray, random: Random) -> Scan:
    """The head jumps about while some of the lines of k-space are read."""
    axis, spectrum = random.integers(2), np.fft.fftn(scan.voxels)
    frequencies = np.ix_(*(np.fft.fftfreq(size, mm) for size, mm in zip(brain.shape, scan.spacing, strict=True)))
    mm, share = random.uniform(2, 9), random.uniform(0.2, 0.6)
    moved = (random.random(frequencies[axis].shape) < share) & (np.abs(frequencies[axis]) > 0.012)
    phase = sum(each * moved * random.normal(0, mm, moved.shape) for each in frequencies)
    return scan.having(np.abs(np.fft.ifftn(spectrum * np.exp(2j * np.pi * np.float32(phase)))) * (scan.voxels != 0))


# Each damage, and words of which a true cause has one.
DAMAGES: dict[str, tuple[Alteration, str]] = {
    "5 to 50 mm cut off": (cut_off, "cut off"),
    "the same, before blank slices": (blank_end, "cut off"),
    "an oblique cut": (oblique_cut, "cut off"),
    "blank slices inside": (blank_slices, "blank slice"),
    "holes": (holes, "hole"),
    "a turned header": (turned_header, "orientation"),
    "noise of 8 to 40%": (noise, "noise"),
    "motion": (motion, "motion"),
}
HARMLESS: list[Alteration] = [
    lambda scan, brain, random: scan,
    lambda scan, brain, random: _noisy(scan, brain, random, 0.03),
    lambda scan, brain, random: shaded(scan, random.uniform(1.5, 4)),
    lambda scan, brain, random: (
        in_thick_slices(scan, round(random.uniform(3, 5) / scan.spacing[2]))
        if scan.spacing[2] > 0.9 and scan.spacing[2] < 2 and scan.sequence == "t1"
        else scan.having(scan.voxels[::-1])
    ),
    lambda scan, brain, random: turned(scan, 2, random.uniform(-20, 20)),
]


@dataclass(frozen=True)
class Outcome:
    """`error` is the larger of those in grey and in white matter, as a share."""

    scan: str
    damage: str | None
    error: float
    problem: str | None


def outcomes(data: Path, scans: str, model: Path | None = None, repeats: int = 1) -> Iterator[Outcome]:
    paths = [path for pattern in SCANS[scans] for path in sorted(data.glob(pattern))]
    for number, path in enumerate(paths):
        sequence = next((name for word, name in SEQUENCES.items() if word in path.name), "t1")
        scan, random = Scan.read(path, sequence), np.random.default_rng([list(SCANS).index(scans), number])
        [clean] = fedpipeline.segment({sequence: scan.image}, model=model)
        assert clean.image, clean.problem
        brain = np.asarray(clean.image.dataobj) > 1
        damages = [(name, alter) for name, (alter, _) in DAMAGES.items()] * repeats
        for damage, alter in [*((None, each) for each in HARMLESS), *damages]:
            [result] = fedpipeline.segment({sequence: alter(scan, brain, random).image}, model=model)
            error = max(abs(result.volumes.get(name, 0) / clean.volumes[name] - 1) for name in ("gm", "wm"))
            yield Outcome(path.name, damage, error, result.problem)


def summary(found: list[Outcome]) -> str:
    rows = []
    for damage, cause in [*((name, words) for name, (_, words) in DAMAGES.items()), (None, None)]:
        group = [each for each in found if each.damage == damage]
        wrong, flagged = [each for each in group if each.error > WRONG], [each for each in group if each.problem]
        missed = [f"{each.error:.1%}" for each in wrong if not each.problem]
        rows.append(
            [
                damage or "none: as it is, light noise, shading, thick slices, a mirror or a turn",
                *map(str, (len(group), len(wrong))),
                f"{len(missed)} ({', '.join(missed)})" if missed else "0",
                str(sum(each.error <= WRONG for each in flagged)),
                f"{sum(bool(re.search(cause, each.problem or '')) for each in flagged)} of {len(flagged)}"
                if cause
                else "",
            ]
        )
    return table(
        ["damage", "scans", "over 5% off", "of those, `ok`", "flagged, though within 5%", "true cause named"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--scans", choices=SCANS, default="held-out")
    parser.add_argument("--model", type=Path, help="a run of `task: structures`, in place of the shipped model")
    parser.add_argument("--page", type=Path, help="also write the table into this page, such as docs/results.md")
    given = parser.parse_args()
    print(text := summary(list(outcomes(given.data, given.scans, given.model))))
    if given.page:
        publish(given.page, "damage", text)


if __name__ == "__main__":
    main()
