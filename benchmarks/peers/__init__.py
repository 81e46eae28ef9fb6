"""The programs that fedpipeline is measured against, each in an environment of its own."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.process import Cost, measure

HERE = Path(__file__).parent
PACKAGES = {
    "atropos": ["antspyx"],
    "nnunet": ["torch==2.15.0", "nnunetv2==2.8.1"],
    "yardstick": ["torch==2.15.0", "nibabel"],
}
OLDER_PYTHON = {"atropos": "python3.13"}  # ANTsPy has no build for a later one
DATA_SETS = {"tissue": 1, "stroke": 2, "all": 3, "hippocampus": 4}  # nnU-Net's numbers for them


def describe_data_set(folder: Path, *, channels: int, labels: Mapping[str, int]) -> None:
    """Write the `dataset.json` of an nnU-Net data set whose images and labels are in place."""
    description = {
        "channel_names": dict.fromkeys(range(channels), "MR"),
        "labels": {"background": 0, **labels},
        "numTraining": len(list((folder / "labelsTr").iterdir())),
        "file_ending": ".nii.gz",
    }
    (folder / "dataset.json").write_text(json.dumps(description))


@dataclass(frozen=True)
class Peers:
    """`out` holds the environments, and the `inputs` that `benchmarks.inputs` wrote."""

    out: Path

    def python(self, peer: str) -> Path:
        folder = self.out / "environments" / peer
        if not (folder / "ready").exists():
            subprocess.run([OLDER_PYTHON.get(peer, sys.executable), "-m", "venv", folder], check=True)
            subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *PACKAGES[peer]], check=True)
            (folder / "ready").touch()
        return folder / "bin/python"

    def atropos(self, case: Path) -> Cost:
        [scan] = case.iterdir()
        with TemporaryDirectory() as scratch:  # ANTs leaves probability maps in TMPDIR
            command = self.python("atropos"), HERE / "atropos.py", scan, f"{scratch}/mask.nii.gz"
            return measure(*command, variables={"TMPDIR": scratch})

    def nnunet(self, case: Path, task: str) -> Cost:
        folders = {f"nnUNet_{part}": str(self.out / "nnunet" / part) for part in ("preprocessed", "results")}
        folders["nnUNet_raw"] = str(self.out / "inputs/nnunet")
        script, number = (self.python("nnunet"), HERE / "nnunet.py"), DATA_SETS[task]
        if not any(Path(folders["nnUNet_results"]).glob(f"Dataset{number:03}*/*/fold_0/*.pth")):
            measure(*script, "plan", number, variables=folders)
        with TemporaryDirectory() as scratch:
            options = "-d", number, "-f", 0, "-c", "2d", "-device", "cpu", "--disable_tta", "--disable_progress_bar"
            alone = "-npp", 0, "-nps", 0  # no worker processes, which on two cores only add their imports
            return measure(*script, "predict", "-i", case, "-o", scratch, *options, *alone, variables=folders)

    def yardstick(self, shared: Path) -> Cost:
        """Its long run."""
        script = self.python("yardstick"), shared / "yardstick.py"
        return measure(*script, shared / "data/ibsr18", "--rounds", 150, "--steps", 25)
