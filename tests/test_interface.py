"""The Python interface, the help, and the installed package."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import fedpipeline
from benchmarks.install import snapshot
from fedpipeline.errors import UsageError
from fedpipeline.machine import shipped_bundle
from tests.phantoms import AFFINE, STROKE_AFFINE, make_site, phantom, save, stroke_phantom, voxels_of

ROOT = Path(__file__).parent.parent


def test_the_example_runs_and_writes_nothing(brain, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(brain), str(brain.with_name("west-01_seg.nii.gz"))])
    runpy.run_path(ROOT / "examples/segment_and_score.py")
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), float(lines[-1].removeprefix("white matter: Dice")) > 0.8) == (4, True)
    assert list(tmp_path.iterdir()) == []


def test_images_in_memory_give_the_masks_of_files(stroke_run, tmp_path, capsys):
    images = [nib.Nifti1Image(phantom(seed)[0], AFFINE) for seed in (1, 2)]
    written = fedpipeline.segment(images, tmp_path / "out")
    assert [result.mask.name for result in written] == ["scan_dseg.nii.gz", "scan-2_dseg.nii.gz"]
    from_file = fedpipeline.segment(make_site(tmp_path / "in", [2]))[0].image
    np.testing.assert_array_equal(voxels_of(written[1].mask), from_file.dataobj)

    scans, label = stroke_phantom(9)
    sequences = {name: nib.Nifti1Image(voxels, STROKE_AFFINE) for name, voxels in scans.items()}
    [result] = fedpipeline.segment(sequences, model=stroke_run.path)
    assert fedpipeline.evaluate(result.image, nib.Nifti1Image(label, STROKE_AFFINE)).mean["penumbra"]["dice"] > 0.7
    with pytest.raises(UsageError, match="an image for each"):
        fedpipeline.segment(sequences["dwi"], model=stroke_run.path)
    assert capsys.readouterr() == ("", "")


def test_one_scan_fine_tunes_the_shipped_weights(tmp_path, cli):
    (file := tmp_path / "federation.yaml").write_text("start_from: shipped\nsteps: 2\nrounds: 1\nsites: {a: a}\n")
    make_site(tmp_path / "a", [1])
    assert cli("run-federation", file, "--out", tmp_path / "run").returncode == 0
    tuned, shipped = (
        torch.load(root / "models/model.pt")["up1.merge.0.weight"].flatten()
        for root in (tmp_path / "run/bundles/refiner", shipped_bundle("refiner"))
    )
    assert 0.99 < torch.cosine_similarity(tuned, shipped, 0) < 1


def test_a_run_that_starts_from_another_takes_its_task_and_its_skill(stroke_run, stroke_file, tmp_path):
    (file := tmp_path / "federation.yaml").write_text("steps: 1\nrounds: 1\nfirst_epochs: 1\n")
    sites = {"north": stroke_file.parent / "north"}
    tuned = fedpipeline.run_federation(file, sites=sites, start_from=stroke_run.path, out=tmp_path / "run")
    before, after = (run.metrics["sites"]["north"]["federated"]["sumnet_fantom"] for run in (stroke_run, tuned))
    assert after["whole_dice"] > before["whole_dice"] - 0.05 > 0.7


@pytest.mark.parametrize(
    "name", ["run-federation", "segment", "evaluate", "check", "provision", "serve", "join", "label"]
)
def test_each_command_has_an_example(cli, name):
    assert f"  fedpipeline {name} " in cli(name, "--help").stdout.partition("Examples:")[2]


def test_the_version_is_shown(cli):
    assert cli("--version").stdout == f"fedpipeline {fedpipeline.__version__}\n"


def test_an_installed_wheel_segments_a_head_and_stays_as_it_is(brain, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "*.nii.gz")
    )
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "lib", source]
    subprocess.run(install, check=True, capture_output=True)
    shutil.rmtree(source)
    noisy = voxels_of(brain) + np.random.default_rng(0).integers(1, 30, nib.load(brain).shape)
    nib.Nifti1Image(noisy.astype(np.int16), nib.load(brain).affine).to_filename(tmp_path / "t1.nii")
    before, script = snapshot(tmp_path / "lib"), "import fedpipeline as f; print(f.__file__, f.segment('t1.nii', '.'))"
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": "lib"}, "capture_output": True, "text": True, "check": True}
    printed = subprocess.run([sys.executable, "-c", script], **options).stdout
    assert printed.startswith(str(tmp_path / "lib"))
    assert "problem=None" in printed
    assert snapshot(tmp_path / "lib") == before
    assert all(
        (tmp_path / "lib/fedpipeline" / name).exists()
        for name in ("reporting/report.html", "labelling/requirements.txt")
    )


def test_a_changed_file_beside_images_in_memory_is_segmented_again(stroke_run, tmp_path):
    scans, _ = stroke_phantom(7)
    case = {name: nib.Nifti1Image(voxels, STROKE_AFFINE) for name, voxels in scans.items()}
    case["tmax"] = save(tmp_path / "tmax.nii", scans["tmax"], STROKE_AFFINE)

    def skipped():
        return fedpipeline.segment(case, tmp_path / "mask.nii.gz", model=stroke_run.path)[0].skipped

    assert [skipped(), skipped()] == [False, True]
    save(case["tmax"], scans["tmax"] / 2, STROKE_AFFINE)
    assert not skipped()
