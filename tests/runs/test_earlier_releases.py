"""Runs that earlier commits really wrote: each is checked out from the history, and run in a process of its own."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import monai.bundle
import pytest

import fedpipeline
from fedpipeline.errors import InputError
from tests.phantoms import make_site, make_stroke_site, voxels_of

pytestmark = pytest.mark.filterwarnings("ignore:(parsing config_file|executing the bundle config)")
ROOT = Path(__file__).parents[2]
FILES = {
    "tissue": "rounds: 3\nsteps: 12\nsites: {a: tissue}\n",
    # Those releases did not normalise a channel of this name, so their models expect it as it is stored.
    "stroke": "task: stroke\nchannels: [T2w, tmax]\nrounds: 3\nsteps: 10\nsites: {a: stroke}\n",
}
FINAL = {"tissue": ("refiner", "dice_gm"), "stroke": ("sumnet_fantom", "whole_dice")}
WRITE_RUNS = """
import shutil, fedpipeline
from fedpipeline.federation.progress import Progress

class CopyUnfinished(Progress):
    def round(self, done, loss):
        if done == 2:
            shutil.copytree(f"{task}-run", f"{task}-unfinished")

assert "release" in fedpipeline.__file__
for task in ("tissue", "stroke"):
    fedpipeline.run_federation(f"{task}.yaml", out=f"{task}-run", progress=CopyUnfinished())
    fedpipeline.segment(f"{task}/01", f"{task}-mask.nii.gz", model=f"{task}-run")
fedpipeline.segment("tissue", "masks")
if fedpipeline.__version__ >= "0.2":
    task = "tuning"
    fedpipeline.run_federation("tissue.yaml", start_from="shipped", out="tuning-run", progress=CopyUnfinished())
    open("kits.yaml", "w").write("start_from: shipped\\nsites: {a: tissue}")
    fedpipeline.provision("kits.yaml", host="localhost", out="kits")
"""


@pytest.fixture(scope="module", params=["f248222", "cb54961"])
def written(request, once):
    archive = subprocess.run(["git", "archive", request.param, "fedpipeline", "bundles"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {request.param}")

    def write(folder):
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder / "release", filter="data")
        make_site(folder / "tissue", [1, 2])
        for path in sorted(make_stroke_site(folder / "stroke", [1, 2]).glob("*/*_dwi.nii.gz")):
            path.rename(str(path).replace("_dwi", "_T2w"))
        for task, text in FILES.items():
            (folder / f"{task}.yaml").write_text(text)
        subprocess.run([sys.executable, "-c", WRITE_RUNS], cwd=folder, env={"PYTHONPATH": "release"}, check=True)
        return folder

    return once(request.param, write)


def score(metrics, task):
    bundle, name = FINAL[task]
    return metrics["sites"]["a"]["federated"][bundle][name]


@pytest.mark.parametrize("task", FILES)
def test_a_stored_run_segments_fine_tunes_and_resumes(written, task, tmp_path):
    run, before = written / f"{task}-run", json.loads((written / f"{task}-run/metrics.json").read_text())
    earlier = voxels_of(written / f"{task}-mask.nii.gz")
    [result] = fedpipeline.segment(written / task / "01", tmp_path / "mask.nii", model=run)
    assert (voxels_of(result.mask) != earlier).sum() < 0.002 * (earlier > 0).sum()

    (file := tmp_path / "tune.yaml").write_text("rounds: 1\nsteps: 2\nfirst_epochs: 1\n")
    tuned = fedpipeline.run_federation(file, sites={"a": written / task}, start_from=run, out=tmp_path / "tuned")
    assert score(tuned.metrics, task) > score(before, task) - 0.05 > 0.6

    resumed = fedpipeline.run_federation(written / f"{task}.yaml", out=written / f"{task}-unfinished")
    assert [each["seconds"] for each in resumed.metrics["rounds"][:2]] == [
        each["seconds"] for each in before["rounds"][:2]
    ]
    assert score(resumed.metrics, task) > score(before, task) - 0.05


def test_a_run_that_began_from_the_weights_shipped_then_is_finished_with_them(written):
    if not (unfinished := written / "tuning-unfinished").exists():
        pytest.skip("this release could not fine-tune")
    resumed = fedpipeline.run_federation(written / "tissue.yaml", start_from="shipped", out=unfinished)
    before = json.loads((written / "tuning-run/metrics.json").read_text())
    assert resumed.metrics["classes"] == before["classes"]
    assert score(resumed.metrics, "tissue") > score(before, "tissue") - 0.05

    server, _ = fedpipeline.provision(written / "kits.yaml", host="localhost", out=written / "kits")
    assert "task: tissue" in (server / "federation.yaml").read_text()  # as in the kits that were handed out


def test_an_earlier_table_of_volumes_is_kept_and_not_mixed_with_the_new_rows(written, brain, tmp_path, cli):
    masks = shutil.copytree(written / "masks", tmp_path / "masks")
    assert "volumes-earlier.csv" in cli("segment", brain, "--out", masks).stdout
    assert (masks / "volumes-earlier.csv").read_bytes() == (written / "masks/volumes.csv").read_bytes()
    assert [line.split(",")[0] for line in (masks / "volumes.csv").read_text().splitlines()] == ["case", "west-01"]
    assert "ventricular CSF" in fedpipeline.evaluate(masks / "01_dseg.nii.gz", written / "tissue").mean


def test_weights_are_not_fine_tuned_on_another_scale_than_they_know(written, tmp_path):
    (file := tmp_path / "tune.yaml").write_text("quantitative: []\n")
    with pytest.raises(InputError, match=r"Give `quantitative: \['T2w'\]`"):
        fedpipeline.run_federation(
            file, sites={"a": written / "stroke"}, start_from=written / "stroke-run", out=tmp_path / "run"
        )


@pytest.mark.parametrize("task", FILES)
def test_monai_still_runs_a_stored_bundles_own_configs(written, task, tmp_path, capsys):
    (bundle, name), site = FINAL[task], written / task
    configs = written / f"{task}-run/bundles" / bundle / "configs"

    def printed_score():
        printed = capsys.readouterr().out
        return json.loads(printed[printed.rindex("{") :])[name]

    monai.bundle.run("evaluate", config_file=str(configs / "evaluate.json"), dataset_dir=site)
    before = json.loads((written / f"{task}-run/metrics.json").read_text())
    assert printed_score() == pytest.approx(score(before, task), abs=0.002)
    options = {"dataset_dir": site, "output_dir": tmp_path, "epochs": 1, "steps": 40, "patch": 32}
    monai.bundle.run("training", config_file=str(configs / "train.json"), **options)
    assert printed_score() > 0.6
    assert fedpipeline.segment(site / "01", model=tmp_path)[0].volumes
