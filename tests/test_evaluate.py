import json
import math

import numpy as np
import pytest

import fedpipeline
from tests.phantoms import AFFINE, save


def box(value, rows):
    mask = np.zeros((20, 10, 10), np.uint8)
    mask[2:8, rows, 2:7] = value
    return mask


def test_scores_match_those_worked_out_by_hand(tmp_path, cli):
    prediction, truth = save(tmp_path / "a.nii", box(3, slice(2, 8))), save(tmp_path / "b.nii", box(3, slice(2, 6)))
    done = cli("evaluate", prediction, truth, "--json")
    assert json.loads(done.stdout)["cases"]["a"]["white matter"] == pytest.approx(
        {
            "dice": 2 * 120 / 300,
            "sensitivity": 1,
            "specificity": 1820 / 1880,
            "precision": 120 / 180,
            "mae": 60 / 2000,
            "hd95_mm": 2 * 1.5,
            "volume_error_ml": 60 * 0.0015,
        }
    )


def test_empty_masks_follow_the_stated_rule(tmp_path):
    prediction, truth = save(tmp_path / "a.nii", box(2, slice(2, 8))), save(tmp_path / "b.nii", box(3, slice(2, 8)))
    absent, invented, missed = fedpipeline.evaluate(prediction, truth).mean.values()
    assert (absent["dice"], absent["precision"], absent["hd95_mm"]) == (1, 1, 0)
    for scores in (invented, missed):
        assert (scores["dice"], scores["precision"], scores["sensitivity"]) == (0, 0, 0)
        assert scores["hd95_mm"] == pytest.approx(math.hypot(20, 15, 10))


def test_a_mask_is_scored_neither_against_another_subject_nor_against_itself(tmp_path):
    mask = save(tmp_path / "scans/masks/01_dseg.nii.gz", box(3, slice(2, 8)))
    save(tmp_path / "02/02_seg.nii.gz", box(3, slice(2, 8)))
    assert "no label for 01" in fedpipeline.evaluate(mask, tmp_path / "02").failed["01"]
    assert "the mask itself" in fedpipeline.evaluate(mask.parent, tmp_path / "scans").failed["01"]


def test_folders_are_paired_by_name_and_a_bad_case_does_not_stop_the_rest(tmp_path, cli):
    mask = box(3, slice(2, 8))
    for name in ("good", "moved", "lonely"):
        save(tmp_path / f"masks/{name}_dseg.nii.gz", mask)
    save(tmp_path / "truth/good/seg.nii", mask)
    save(tmp_path / "truth/moved/seg.nii", mask, AFFINE * [2, 1, 1, 1])
    done = cli("evaluate", tmp_path / "masks", tmp_path / "truth")
    assert done.returncode == 1
    assert done.stdout.count("good") == 3
    assert "another grid" in done.stderr
    assert "no label for lonely" in done.stderr
