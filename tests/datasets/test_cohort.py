import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from fedpipeline.datasets.cohort import find_cohort, load_record
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.datasets.inspection import inspect
from fedpipeline.errors import InputError
from fedpipeline.tasks import TISSUE
from tests.phantoms import AFFINE, make_site, phantom, save

IMAGE, LABEL = phantom()


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("scan", "label"),
    [
        ("{}/{}.nii.gz", "{}/{}_seg.nii.gz"),
        ("{}/t1.nii", "{}/label.nii"),
        ("{}/study.nii", "{}/seg.nii"),
        ("{}_T1w.nii.gz", "{}_dseg.nii.gz"),
        ("images/{}.mha", "labels/{}.mha"),
    ],
)
def test_scans_find_their_labels(tmp_path, scan, label):
    names = ["01", "Zoë 2"]
    touch(tmp_path, *(pattern.format(name, name) for name in names for pattern in (scan, label)))
    touch(tmp_path, "._01.nii.gz", "__MACOSX/01.nii.gz", "01/01_FLAIR.nii.gz", "01/brainmask.nii.gz", "notes.txt")
    assert [(case.name, *case.scans(TISSUE), case.label(TISSUE)) for case in find_cases(tmp_path, TISSUE)] == [
        (name, tmp_path / scan.format(name, name), tmp_path / label.format(name, name)) for name in names
    ]


def test_scans_of_one_name_are_told_apart(tmp_path):
    touch(tmp_path, "may/01.nii", "june/01.nii")
    cases = find_scans([tmp_path / "may", tmp_path / "june", tmp_path / "may/01.nii"], TISSUE)
    assert sorted(case.name for case in cases) == ["june_01", "may_01"]


@pytest.mark.parametrize(("subjects", "split"), [(1, (1, 0)), (2, (1, 1)), (10, (8, 2))])
def test_a_fifth_of_the_subjects_is_kept_for_validation(tmp_path, subjects, split):
    touch(tmp_path, "extra.nii", *(f"{n}{ending}.nii" for n in range(subjects) for ending in ("", "_seg")))
    cohort = find_cohort(tmp_path, TISSUE)
    assert (len(cohort.train), len(cohort.validate)) == split
    assert len({record["name"] for record in cohort.train + cohort.validate}) == subjects
    assert cohort.skipped == ("extra",)


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ({"train": ["1"]}, "no labelled subject '1'. The nearest are 01"),
        ({"train": ["01"], "validate": ["01"]}, "01 would be both"),
        ({"validate": ["01", "02"]}, "no subject is left"),
    ],
)
def test_a_split_that_cannot_work_is_named(tmp_path, lists, cause):
    with pytest.raises(InputError, match=cause):
        find_cohort(make_site(tmp_path, [1, 2]), TISSUE, **lists)


def test_a_subjects_sessions_stay_together(tmp_path):
    names = [f"sub-{subject}_ses-{session}" for subject in range(5) for session in (1, 2)]
    touch(tmp_path, "sub-9_seg.nii", *(f"{name}_{kind}.nii" for name in names for kind in ("T1w", "seg")))
    cohort = find_cohort(tmp_path, TISSUE)
    assert (len(cohort.validate), len({record["name"][:5] for record in cohort.validate})) == (2, 1)
    assert cohort.skipped == ("sub-9",)
    with pytest.raises(InputError, match="sub-0 would be both"):
        find_cohort(tmp_path, TISSUE, train=names[:1], validate=names[1:2])


def test_a_pattern_that_matches_nothing_is_refused_for_training(tmp_path):
    with pytest.raises(InputError, match=r"no image matches \*_manual.nii, the pattern for label"):
        find_cohort(make_site(tmp_path, [1]), replace(TISSUE, label="*_manual.nii"))


def test_files_given_one_by_one_are_named_after_their_subjects(tmp_path):
    names = ["p1/anat/t1.nii", "p2/ses-1/anat/t1.nii", "p3_seg.nii", "p3_t1.nii"]
    touch(tmp_path, *names)
    cases = find_scans([tmp_path / name for name in names], TISSUE)
    assert {case.name: case.scans(TISSUE)[0].name for case in cases} == {
        "p1": "t1.nii",
        "p2_ses-1": "t1.nii",
        "p3": "p3_t1.nii",
    }


def test_one_scan_under_two_names_cannot_be_trained_and_validated_on(tmp_path):
    make_site(tmp_path, [1])
    for kind in ("T1w", "seg"):
        shutil.copy(tmp_path / f"01/01_{kind}.nii.gz", tmp_path / f"copy_{kind}.nii.gz")
    with pytest.raises(InputError, match="is the same scan as"):
        inspect({"site": find_cohort(tmp_path, TISSUE)}, TISSUE).require_sound()


def loaded(folder, label, affine=AFFINE, **options):
    files = {"image": save(folder / "a.nii", IMAGE), "label": save(folder / "a_seg.nii", label, affine)}
    return load_record(files | options, TISSUE)


def test_labels_are_read_as_meant(tmp_path):
    turned = nib.Nifti1Image(LABEL, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    own = {"csf": [4], "gm": [3, 42], "wm": [2]}
    for subject in (
        loaded(tmp_path / "floats", LABEL + 1e-7, AFFINE + np.diag([1e-7, 0, 0, 0])),
        loaded(tmp_path / "turned", np.asarray(turned.dataobj), turned.affine),
        loaded(tmp_path / "own", np.array([0, 4, 42, 2], np.uint8)[LABEL], values=own),
    ):
        np.testing.assert_array_equal(subject.truth, LABEL)


@pytest.mark.parametrize(
    ("label", "affine", "cause"),
    [
        (LABEL, nib.affines.from_matvec(np.eye(3), [5, 0, 0]) @ AFFINE, "another grid.*5.0 mm"),
        (LABEL[1:], AFFINE, "another grid.*shape"),
        (LABEL * 2, AFFINE, r"unknown label values \[4, 6\]"),
        (LABEL * 0.4, AFFINE, "fractions"),
        (LABEL.clip(0, 1), AFFINE, "marks no grey matter"),
        (np.array([0, 1, 3, 2], np.uint8)[LABEL], AFFINE, "white matter, grey matter"),
    ],
)
def test_a_wrong_label_is_named(tmp_path, label, affine, cause):
    with pytest.raises(InputError, match=f"a_seg.nii .*{cause}"):
        loaded(tmp_path, label, affine)
