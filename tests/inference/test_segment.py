import csv
import shutil
import subprocess
import sys
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import fedpipeline
from fedpipeline.io.volume import read_volume, write_volume
from tests.phantoms import save, voxels_of


def table(folder):
    with (folder / "volumes.csv").open(encoding="utf-8") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def test_segment_imports_neither_torch_nor_monai_and_turns_telemetry_off(brain, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "fedpipeline", "segment", brain, "--out", tmp_path / "m.nii"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env={"HOME": str(tmp_path)})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "monai", "SimpleITK", "pydicom.dataset", "scipy.ndimage"}
    written = {path.name for path in tmp_path.iterdir()}  # telemetry would store a device identifier
    assert written == {"m.nii", "m_desc-structures_dseg.nii.gz"}


def test_the_mask_lies_on_the_inputs_own_grid(brain, tmp_path):
    turn = [[2, -1], [0, 1], [1, -1]]
    turned = nib.load(brain).as_reoriented(turn)
    oblique = nib.affines.from_matvec(Rotation.from_euler("x", 15, degrees=True).as_matrix()) @ turned.affine
    scan = save(tmp_path / "turned.nii", np.asarray(turned.dataobj), oblique)
    clean, other = fedpipeline.segment([brain, scan], tmp_path)
    np.testing.assert_array_equal(nib.load(other.mask).affine, nib.load(scan).affine)
    np.testing.assert_array_equal(voxels_of(other.mask), nib.load(clean.mask).as_reoriented(turn).dataobj)


def test_a_batch_survives_a_bad_case_and_lists_volumes_as_text(brain, tmp_path, cli):
    (scans := tmp_path / "scans").mkdir()
    shutil.copy(brain, scans / "=SUM(A1).nii.gz")
    (scans / "0broken.nii.gz").write_text("not an image")
    done = cli("segment", scans, "--out", tmp_path)
    assert done.returncode == 1
    assert "0broken.nii.gz cannot be read" in done.stderr
    assert cli("segment", brain, "--out", tmp_path).returncode == 0
    rows, mask = table(tmp_path), voxels_of(tmp_path / "=SUM(A1)_dseg.nii.gz")
    assert list(rows) == ["0broken", "'=SUM(A1)", "west-01"]
    volumes = [float(rows["'=SUM(A1)"][f"{name}_matter_ml"]) for name in ("grey", "white")]
    assert volumes == pytest.approx(np.bincount(mask.ravel())[2:] * 1.1 * 1.6 * 1.1 / 1000, abs=0.01)


def test_no_real_t1_is_rejected(real_data):
    checks = [fedpipeline.check(real_data / name) for name in ("ibsr18", "oasis")]
    assert [(len(each.cases), each.problems) for each in checks] == [(14, []), (4, [])]
    odd = [real_data / "ibsr18/IBSR_06", real_data / "ibsr18/IBSR_10", real_data / "oasis/1122"]  # nearest the limits
    assert [result.problem for result in fedpipeline.segment(odd)] == [None] * 3


def test_a_mask_never_replaces_a_scan(brain, tmp_path, cli):
    scan = shutil.copy(brain, tmp_path / "scan.nii.gz")
    assert cli("segment", scan, "--out", scan).returncode == 2
    assert scan.read_bytes() == brain.read_bytes()


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha"])
def test_a_mask_replaces_an_earlier_mask_but_never_a_manual_label(brain, tmp_path, suffix):
    manual = tmp_path / f"manual{suffix}"
    write_volume(replace(read_volume(brain.with_name("west-01_seg.nii.gz")), path=manual))
    before = manual.read_bytes()
    assert "would be lost" in fedpipeline.segment(brain, manual)[0].problem
    assert manual.read_bytes() == before
    assert [fedpipeline.segment(brain, tmp_path / f"mask{suffix}")[0].problem for _ in range(2)] == [None, None]


def test_a_brain_of_half_size_is_written_but_fails_its_check(brain, tmp_path, cli):
    scan = save(tmp_path / "half.nii", voxels_of(brain), nib.load(brain).affine @ np.diag([0.5, 0.5, 0.5, 1]))
    done = cli("segment", scan, "--out", tmp_path)
    assert done.returncode == 1
    assert (tmp_path / "half_dseg.nii.gz").exists()
    assert "Check the voxel size" in table(tmp_path)["half"]["quality"]
