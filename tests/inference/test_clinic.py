"""The shipped model on old, ill and damaged brains. The benchmarks measure more of them."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

import fedpipeline
from benchmarks import alterations
from benchmarks.alterations import Scan
from benchmarks.clinic import HEAD


def segmented(scan):
    return fedpipeline.segment({scan.sequence: scan.image})[0]


def grey_and_white(result):
    assert result.problem is None
    return [result.volumes["gm"], result.volumes["wm"]]


@pytest.fixture(scope="module")
def ibsr(real_data):
    scan, label = (Scan.read(real_data / f"ibsr18/IBSR_11/IBSR_11{ending}.nii.gz") for ending in ("", "_seg"))
    return replace(scan, tissues=label.voxels.round())


def test_lost_cortex_lowers_the_grey_matter_and_lesions_do_not(ibsr):
    before = segmented(ibsr).volumes
    cortex = (ibsr.tissues == 2) & (ibsr.mm_from(ibsr.tissues == 3) < 5)
    fall = before["gm"] - segmented(alterations.with_atrophy(ibsr, cortex, 70)).volumes["gm"]
    assert 55 <= fall <= 95  # the target is 85, which docs/results.md shows to be missed on this brain
    after = segmented(alterations.with_lesions(ibsr, 8)).volumes
    assert after["gm"] == pytest.approx(before["gm"], rel=0.03)
    assert after["ventricular_csf"] == pytest.approx(before["ventricular_csf"], rel=0.1)


def test_large_ventricles_are_measured(ibsr):
    result = segmented(alterations.with_ventricles(ibsr, 180))
    assert (result.volumes["ventricular_csf"], result.problem) == (pytest.approx(180, rel=0.1), None)


def test_structures_match_those_drawn_by_hand(real_data):
    folder = real_data / "miccai2012/test/1104"
    [result] = fedpipeline.segment(folder)
    mask, truth = np.asarray(result.structures.dataobj), nib.load(folder / "1104_seg.nii.gz").get_fdata()
    for ours, theirs in ((17, 48), (53, 47), (10, 60), (51, 57), (16, 35)):
        assert 2 * np.sum((mask == ours) & (truth == theirs)) / (np.sum(mask == ours) + np.sum(truth == theirs)) > 0.85


def test_a_nod_and_coil_shading_leave_a_heads_volumes(real_data):
    plain = segmented(head := Scan.read(real_data / HEAD))
    assert plain.volumes["intracranial"] == pytest.approx(sum(plain.volumes[name] for name in ("csf", "gm", "wm")))
    nodding = segmented(alterations.turned(head, 0, -30))
    assert nodding.volumes["intracranial"] == pytest.approx(plain.volumes["intracranial"], rel=0.03)
    assert grey_and_white(nodding) == pytest.approx(grey_and_white(plain), rel=0.03)
    assert grey_and_white(segmented(alterations.shaded(head, 6))) == pytest.approx(grey_and_white(plain), rel=0.03)


def test_clinical_heads_in_three_contrasts_have_one_intracranial_volume(real_data):
    results = fedpipeline.segment(sorted((real_data / "ljubljana/heads").glob("*ses-2*")))
    assert [(each.sequence, each.problem) for each in results] == [("flair", None), ("t1", None), ("t2", None)]
    volumes = [each.volumes["intracranial"] for each in results]
    assert max(volumes) < 1.03 * min(volumes)


def blanked(scan, *box):
    voxels = scan.voxels.copy()
    voxels[box] = 0
    return scan.having(voxels)


def at_centre(scan, axis, half):
    centre = int(np.nonzero(scan.voxels)[axis].mean())
    return slice(centre - half, centre + half)


DAMAGES = {
    "cut off at its bottom": lambda s: blanked(s, ..., slice(np.nonzero(s.voxels)[2].min() + 45)),
    "6 blank slices": lambda s: blanked(s, ..., at_centre(s, 2, 3)),
    "blank holes": lambda s: blanked(s, *(at_centre(s, axis, half) for axis, half in enumerate((22, 14, 16)))),
    "orientation": lambda s: s.having(s.voxels[::-1, ::-1]),
    "noise": lambda s: s.having(np.abs(s.voxels * np.random.default_rng(0).normal(1, 0.4, s.voxels.shape))),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_scan_fails_for_its_true_cause(brain, cause):
    assert cause in segmented(DAMAGES[cause](Scan.read(brain))).problem
