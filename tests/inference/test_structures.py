"""What `segment` writes with the shipped model, and which scan it takes."""

import csv
import shutil

import nibabel as nib
import numpy as np
import pytest

import fedpipeline
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.tasks import SHIPPED_TASK, TISSUE
from tests.phantoms import phantom, save, voxels_of

FREESURFER = {
    1: [4, 43, 5, 44, 14, 15, 24],
    2: [3, 42, 8, 47, 10, 49, 11, 50, 12, 51, 13, 52, 17, 53, 18, 54, 26, 58, 28, 60],
    3: [2, 41, 7, 46, 16],
}


def rows_of(path, delimiter=","):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


@pytest.fixture(scope="module")
def masks(brain, tmp_path_factory):
    fedpipeline.segment(brain, folder := tmp_path_factory.mktemp("masks"))
    return folder


def test_both_masks_and_all_tables_agree(masks):
    tissues, structures = (voxels_of(masks / f"west-01{part}_dseg.nii.gz") for part in ("", "_desc-structures"))
    for tissue, values in FREESURFER.items():
        np.testing.assert_array_equal(tissues == tissue, np.isin(structures, values))
    assert [each["name"] for each in rows_of(masks / "dseg.tsv", "\t")] == ["CSF", "grey matter", "white matter"]
    names = {int(each["index"]): each["name"] for each in rows_of(masks / "desc-structures_dseg.tsv", "\t")}
    assert (
        set(names) == {value for values in FREESURFER.values() for value in values} == set(np.unique(structures)) - {0}
    )
    assert np.nonzero(structures == 17)[0].mean() < np.nonzero(structures == 53)[0].mean()

    [row], voxel_ml = rows_of(masks / "volumes.csv"), 1.1 * 1.6 * 1.1 / 1000
    ventricles = [value for value in FREESURFER[1] if value != 24]
    expected = {"left_hippocampus": [17], "ventricular_csf": ventricles, "whole_brain": names.keys() - {24}}
    for name, values in expected.items():
        assert float(row[f"{name}_ml"]) == pytest.approx(np.isin(structures, list(values)).sum() * voxel_ml, abs=0.01)
    assert (row["csf_ml"], row["intracranial_ml"], row["sequence"], row["quality"]) == ("", "", "t1", "ok")
    assert row["model"].startswith("shipped-")


def test_a_rerun_gives_the_same_row_and_follows_a_corrected_mask(brain, masks, tmp_path):
    shutil.copytree(masks, tmp_path, dirs_exist_ok=True)
    [again] = fedpipeline.segment(brain, tmp_path, task="tissue")
    assert (again.skipped, rows_of(tmp_path / "volumes.csv")) == (True, rows_of(masks / "volumes.csv"))

    structures = nib.load(path := tmp_path / "west-01_desc-structures_dseg.nii.gz")
    save(path, structures.get_fdata() * (voxels_of(path) != 17), structures.affine)
    corrected = path.read_bytes()
    assert fedpipeline.segment(brain, tmp_path)[0].volumes["left_hippocampus"] == 0
    again.mask.unlink()
    assert "would be lost" in fedpipeline.segment(brain, tmp_path)[0].problem
    assert path.read_bytes() == corrected


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_table_of_three_tissues_makes_way_whole(tmp_path, separator):
    earlier = separator.join(["case", "ventricular_csf_ml", "grey_matter_ml", "remark\r\n01", "20", "900", "é"])
    (tmp_path / "volumes-earlier.csv").write_text("older still")
    (tmp_path / "volumes.csv").write_bytes(earlier.encode("cp1252"))
    fedpipeline.segment(save(tmp_path / "in/02.nii", phantom()[0]), tmp_path)
    assert (tmp_path / "volumes-earlier-2.csv").read_bytes() == earlier.encode("cp1252")
    assert (tmp_path / "volumes-earlier.csv").read_text() == "older still"
    assert [row["case"] for row in rows_of(tmp_path / "volumes.csv")] == ["02"]


def test_a_case_gives_its_plain_t1_or_else_its_best_other_sequence(tmp_path):
    names = "a/flair a/t1 a/t1ce b_T2w b_FLAIR sub-c_ce-gad_T1w sub-c_T2w d_t2_flair_brain e_T1_FLAIR f_PD"
    for name in names.split():
        save(tmp_path / f"{name}.nii", phantom()[0])
    taken = {each.case: each.sequence for each in fedpipeline.segment(tmp_path)}
    assert taken == {"a": "t1", "b": "t2", "sub-c": "t1c", "d": "flair", "e": "t1", "f": None}
    asked_for = fedpipeline.segment([tmp_path / "b_T2w.nii", tmp_path / "b_FLAIR.nii"])
    assert [(each.case, each.sequence) for each in asked_for] == [("b_T2w", "t2"), ("b_FLAIR", "flair")]
    assert "another sequence" in fedpipeline.segment(tmp_path / "f_PD.nii")[0].problem


@pytest.mark.parametrize(
    "names",
    [
        "p1/mprage_sag p1/ax_t2 p1/seg p2/mprage_sag p2/ax_t2 p2/seg",
        "p1/p1_t1 p1/ax_flair p1/seg",
        "raw/01_t1 raw/01_t2 reg/01_t2 seg/01_seg",
        "sub-01_acq-x_T1w sub-01_acq-a_T2w sub-01_acq-b_T2w sub-01_dseg",
        "01_t1 01_flair 01_seg 01_flair_seg",
        "01 01_desc-structures_dseg",
    ],
)
def test_other_sequences_never_part_a_t1_from_its_label(tmp_path, names):
    for name in names.split():
        save(tmp_path / f"{name}.nii.gz", phantom()[1])
    cases, with_stand_ins = (
        [each for each in find_cases(tmp_path, t) if each.scanned(t)] for t in (TISSUE, SHIPPED_TASK)
    )
    assert cases == with_stand_ins
    assert {each.labelled for each in cases} == {True}


def test_a_flair_without_a_t1_finds_its_label(tmp_path):
    for name in ["01_t1", "01_seg", "02_flair", "02_flair_seg", "03/t2", "03/seg"]:
        save(tmp_path / f"{name}.nii.gz", phantom()[1])
    found = {each.name: sorted(each.files) for each in find_cases(tmp_path, SHIPPED_TASK)}
    assert found == {name: ["label", "t1"] for name in ("01", "02", "03")}


def test_a_real_flair_and_t2_agree_with_the_t1_and_need_their_names(real_data, tmp_path):
    scans = [real_data / f"ljubljana/stripped/sub-07_{ending}.nii.gz" for ending in ("T1w", "T2w", "FLAIR")]
    t1, *others = fedpipeline.segment(scans, tmp_path)
    assert [each.problem for each in (t1, *others)] == [None] * 3
    for other in others:
        scores = fedpipeline.evaluate(other.mask, t1.mask).mean
        assert list(scores) == ["CSF", "grey matter", "white matter"]
        assert min(scores[f"{name} matter"]["dice"] for name in ("grey", "white")) >= 0.82
    assert "as in 01_FLAIR.nii.gz" in fedpipeline.segment(nib.load(scans[2]).slicer[:])[0].problem
    assert fedpipeline.segment({"flair": nib.load(scans[2]).slicer[:]})[0].problem is None
