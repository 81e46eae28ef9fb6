import shutil

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from PIL import Image

import fedpipeline
from fedpipeline import machine
from fedpipeline.machine import shipped_bundle
from tests.phantoms import make_site, phantom, save, voxels_of


def test_a_rerun_skips_what_is_done_and_keeps_corrections(brain, tmp_path, cli):
    scan, out = shutil.copy(brain, tmp_path / "01.nii.gz"), tmp_path / "out"
    [first] = fedpipeline.segment(scan, out)
    written = first.mask.stat().st_mtime_ns
    assert "(done before)" in cli("segment", scan, "--out", out).stdout
    assert first.mask.stat().st_mtime_ns == written

    save(scan, voxels_of(brain)[::-1], nib.load(brain).affine)
    [changed] = fedpipeline.segment(scan, out)
    assert (changed.skipped, changed.mask) == (False, first.mask)

    mask = nib.load(first.mask)
    nib.Nifti1Image(voxels_of(first.mask).clip(0, 2), mask.affine, mask.header).to_filename(first.mask)
    corrected = first.mask.read_bytes()
    assert fedpipeline.segment(scan, out)[0].volumes["wm"] == 0
    assert "was edited" in fedpipeline.segment(scan, first.mask, model=shipped_bundle("threshnet"))[0].problem
    assert first.mask.read_bytes() == corrected


def test_a_mask_that_an_itk_editor_saved_and_other_tools_files_are_kept(tmp_path):
    scan = save(tmp_path / "01.nii", phantom()[0])
    [result] = fedpipeline.segment(scan, tmp_path)
    (mask := SimpleITK.ReadImage(result.mask))[0, 0, 0] = 3
    SimpleITK.WriteImage(mask, result.mask)
    series = save(tmp_path / "series.nii", np.zeros((4, 4, 4, 4)))
    save(tmp_path / "new_label-gm_probseg.nii.gz", phantom()[0])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for out in (tmp_path, series, tmp_path / "new.nii"):
        assert "would be lost" in fedpipeline.segment(scan, out, probabilities=True)[0].problem
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_probabilities_and_an_overlay_come_on_request_and_are_not_taken_for_scans(brain, tmp_path):
    shutil.copy(brain, tmp_path / "01.nii.gz")
    fedpipeline.segment(tmp_path, tmp_path)
    [result] = fedpipeline.segment(tmp_path, tmp_path, overlay=True, probabilities=True)
    maps = np.stack([voxels_of(tmp_path / f"01_label-{name}_probseg.nii.gz") for name in ("csf", "gm", "wm")])
    assert (np.argmax([1 - maps.sum(0), *maps], 0) != voxels_of(result.mask)).mean() < 5e-4  # by structure
    assert np.ptp(np.asarray(Image.open(tmp_path / "01_dseg.png")), axis=2).max() > 50  # in colour
    assert [each.skipped for each in fedpipeline.segment(tmp_path, tmp_path, probabilities=True)] == [True]


@pytest.mark.filterwarnings("ignore:(parsing config_file|executing the bundle config)")
def test_a_bundle_finishes_its_batch_and_then_names_each_failure(tmp_path):
    save(tmp_path / "in/b.nii", phantom()[0])
    (tmp_path / "in/a.nii").write_text("not an image")
    config = str(shipped_bundle("refiner") / "configs/inference.json")
    with pytest.raises(RuntimeError) as failure:
        monai.bundle.run(config_file=config, dataset_dir=tmp_path / "in", output_dir=tmp_path)
    unreadable, too_small = str(failure.value.__cause__).splitlines()
    assert "a.nii cannot be read" in unreadable
    assert "failed its quality check" in too_small
    assert (tmp_path / "b_dseg.nii.gz").exists()


def test_cases_side_by_side_give_the_masks_and_order_of_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 3)
    site = make_site(tmp_path / "site", range(1, 6))
    (site / "02/02_T1w.nii.gz").write_bytes(b"cut off")
    results = [fedpipeline.segment(site, tmp_path / str(threads), threads=threads) for threads in (1, 3)]
    assert [bool(result.mask) for result in results[1]] == [True, False, True, True, True]
    assert (tmp_path / "1/volumes.csv").read_text() == (tmp_path / "3/volumes.csv").read_text()
    for alone, together in zip(*results, strict=True):
        assert alone.mask is None or np.array_equal(voxels_of(alone.mask), voxels_of(together.mask))
