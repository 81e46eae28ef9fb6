"""Write the scans and sites that `benchmarks.compare` works on.

python -m benchmarks.inputs DATA OUT

`cases/NAME` is a case as users give it, and `peers/NAME` the same as the peers need it:
stripped, 3-D and named by channel.
"""

import sys
import tarfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import yaml

from benchmarks.peers import DATA_SETS, describe_data_set
from benchmarks.prepared import prepared
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.io.volume import Volume, read_volume, write_volume
from fedpipeline.preprocessing.resampling import resample
from fedpipeline.tasks import TISSUE

MANY = 100


def save(volume: Volume, path: Path) -> None:
    write_volume(replace(volume, path=path, qform=None))


def at_spacing(scan: Volume, mm: Sequence[float]) -> Volume:
    shape = tuple(np.round(scan.spacing * scan.voxels.shape / np.array(mm)).astype(int))
    zoom = np.divide(scan.voxels.shape, shape)
    affine = scan.affine @ nib.affines.from_matvec(np.diag(zoom), (zoom - 1) / 2)
    return replace(scan, voxels=resample(scan.voxels.astype(np.float32), shape).round().astype(np.int16), affine=affine)


def pair(data: Path, subject: str) -> list[Volume]:
    """A T1 and its label."""
    return [read_volume(path) for path in sorted(next(data.glob(f"*/{subject}")).glob("*.nii.gz"))]


def stroke_case(data: Path, number: int) -> dict[str, Volume]:
    files = {name: next(data.glob(f"isles2022/**/*case{number:04}*_{name}.nii.gz")) for name in ("dwi", "adc", "msk")}
    grid = read_volume(files["dwi"])
    return {name: replace(grid, voxels=read_volume(path).voxels) for name, path in files.items()}


def write_cases(data: Path, out: Path) -> None:
    with TemporaryDirectory() as scratch, tarfile.open(data / "odd/dicom_t1_studyforrest.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
        [series] = find_scans([Path(scratch)], TISSUE)[0].scans(TISSUE)
        head = read_volume(series)
    thick = pair(data, "1002")[0]
    scans = {
        "ibsr": pair(data, "IBSR_11")[0],
        "oasis": pair(data, "1001")[0],
        "thick": at_spacing(thick, [5 if code in "SI" else 1 for code in nib.aff2axcodes(thick.affine)]),
        "head-1mm": at_spacing(head, [1] * 3),
        "head": at_spacing(head, [0.5] * 3),
    }
    for name, scan in scans.items():
        save(scan, out / "cases" / name / "t1.nii.gz")
        if not name.startswith("head"):
            save(scan, out / "peers" / name / "a_0000.nii.gz")
    for channel, (name, scan) in enumerate(list(stroke_case(data, 4).items())[:2]):
        save(scan, out / f"cases/stroke/{name}.nii.gz")
        save(scan, out / f"peers/stroke/a_{channel:04}.nii.gz")


def write_sites(data: Path, out: Path) -> None:
    """`many` holds copies of two subjects, each with a contrast of its own so that none is taken for another."""
    for number, (scan, label) in enumerate(pair(data, subject) for subject in ("IBSR_11", "1001")):
        save(label, kept := out / f"labels/{number}.nii.gz")
        for copy in range(number, MANY, 2):
            voxels = np.ceil(1000 * (scan.voxels / np.float32(scan.voxels.max())) ** (0.8 + copy / 200))
            save(replace(scan, voxels=voxels.astype(np.int16)), out / f"sites/many/{copy}_T1w.nii.gz")
            (out / f"sites/many/{copy}_seg.nii.gz").symlink_to(kept.resolve())
    for name, volume in zip(("T1w", "seg"), pair(data, "IBSR_07"), strict=True):
        save(volume, out / f"sites/tissue/a_{name}.nii.gz")
    for name, volume in stroke_case(data, 1).items():
        save(volume, out / f"sites/stroke/a_{name}.nii.gz")


def write_federations(data: Path, out: Path) -> None:
    """IBSR by scanner, and the same subjects in one site that takes the steps of all three."""
    prepared(out / "ibsr", "ibsr", data / "ibsr18")
    content = yaml.safe_load((out / "ibsr/scanners.yaml").read_bytes()) | {"validate_every": 0, "adapt_rounds": 0}
    lists = {use: [name for site in content["sites"].values() for name in site[use]] for use in ("train", "validate")}
    pooled = {"local_epochs": len(content["sites"]), "sites": {"all": {"path": "scanners", **lists}}}
    (out / "ibsr/federated.yaml").write_text(yaml.safe_dump(content))
    (out / "ibsr/pooled.yaml").write_text(yaml.safe_dump(content | pooled))


def write_nnunet(data: Path, out: Path) -> None:
    """The subjects that nnU-Net plans its networks on."""
    cases = {
        "tissue": [pair(data, f"IBSR_{number:02}") for number in (1, 3, 4, 5, 6, 7, 8, 9, 16, 18)],
        "stroke": [list(stroke_case(data, number).values()) for number in (1, 2, 3)],
    }
    for task, subjects in cases.items():
        folder = out / f"nnunet/Dataset{DATA_SETS[task]:03}_{task}"
        for number, (*scans, label) in enumerate(subjects):
            save(label, folder / f"labelsTr/s{number}.nii.gz")
            for channel, scan in enumerate(scans):
                save(scan, folder / f"imagesTr/s{number}_{channel:04}.nii.gz")
        describe_data_set(folder, channels=len(scans), labels=TISSUE.values if task == "tissue" else {"lesion": 1})


if __name__ == "__main__":
    for write in (write_federations, write_nnunet, write_cases, write_sites):
        write(*map(Path, sys.argv[1:]))
