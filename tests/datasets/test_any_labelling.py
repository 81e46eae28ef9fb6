"""Folders of users' own sequences and classes, as tools and public data sets leave them."""

import json

import numpy as np
import pytest
import SimpleITK
import yaml

import fedpipeline
from tests.phantoms import STRUCTURE_AFFINE, STRUCTURES, save, structure_phantom

IMAGE, LABEL = structure_phantom()
ML = dict(zip(STRUCTURES, np.bincount(LABEL.ravel())[1:] / 1000, strict=True))
BOTH = "left_hippocampus+right_hippocampus"


def volumes(folder, files, labels=None, classes=STRUCTURES, channels=("t1",)):
    """The mL of each class that `check` finds drawn in the one case that the files make."""
    for name, voxels in files.items():
        save(folder / "site" / name, voxels.astype(np.int16), STRUCTURE_AFFINE)
    site = {"path": "site", "labels": labels}
    settings = {"task": "custom", "channels": list(channels), "classes": classes, "sites": {"a": site}}
    (file := folder / "federation.yaml").write_text(yaml.safe_dump(settings))
    [case] = fedpipeline.check(file).cases
    assert case.problems == []
    return case.volumes_ml


@pytest.mark.parametrize(
    ("channels", "scans", "label"),
    [
        (["t1", "t1ce", "t2", "flair"], ["a-t1n", "a-t1c", "a-t2w", "a-t2f"], "a-seg"),
        (["T1w", "FLAIR"], ["sub-01_acq-mprage_T1w", "sub-01_acq-space_FLAIR"], "derivatives/sub-01_dseg"),
        (["t1", "t1ce"], ["sub-01_T1w", "sub-01_ce-gad_T1w"], "derivatives/sub-01_desc-manual_dseg"),
        (["flair"], ["imagesTr/a"], "labelsTr/a"),
        (["flair"], ["a_flair", "a_T1w"], "a_flair_seg"),
    ],
)
def test_a_cases_sequences_are_found_under_their_usual_names(tmp_path, channels, scans, label):
    files = {f"{name}.nii": IMAGE for name in scans} | {f"{label}.nii": LABEL}
    assert volumes(tmp_path, files, channels=channels) == pytest.approx(ML)


def test_evaluate_pairs_a_label_that_names_its_sequence(tmp_path):
    save(tmp_path / "site/a_flair_seg.nii", LABEL)
    save(tmp_path / "masks/a_dseg.nii.gz", LABEL)
    assert list(fedpipeline.evaluate(tmp_path / "masks", tmp_path / "site", classes=STRUCTURES).cases) == ["a"]


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        ({"classes": ["GM", "WM"]}, "tissue"),
        ({"channels": ["t2"], "classes": ["gm"]}, "custom"),
        ({"classes": ["ventricles"]}, "custom"),
    ],
)
def test_other_classes_or_sequences_than_those_of_tissue_imply_a_custom_task(tmp_path, flags, task):
    assert fedpipeline.check(tmp_path, **flags).task == task


def test_a_dataset_json_that_names_one_class_leaves_the_others_unknown(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/dataset.json").write_text(json.dumps({"labels": {"background": 0, "Brain stem": 1}}))
    assert volumes(tmp_path, {"a.nii": IMAGE, "a_seg.nii": LABEL == 3}) == pytest.approx({"brainstem": ML["brainstem"]})


@pytest.mark.parametrize(
    ("segments", "values", "labels", "drawn"),
    [
        (STRUCTURES, [0, 1, 2, 0], {"left_hippocampus": 1, "right_hippocampus": 2}, STRUCTURES[:2]),
        (
            ["hippocampi", "brainstem"],
            [0, 1, 1, 2],
            {BOTH: 1, "brainstem": 2, "background": "other"},
            [BOTH, "brainstem"],
        ),
    ],
)
def test_named_segments_keep_to_what_their_site_says_that_it_draws(tmp_path, segments, values, labels, drawn):
    image = SimpleITK.ReadImage(save(tmp_path / "label.nii", np.uint8(values)[LABEL], STRUCTURE_AFFINE))
    for number, name in enumerate(segments):
        image.SetMetaData(f"Segment{number}_Name", name)
        image.SetMetaData(f"Segment{number}_LabelValue", str(number + 1))
    (tmp_path / "site").mkdir()
    SimpleITK.WriteImage(image, tmp_path / "site/a.seg.nrrd")
    expected = {key: sum(ML[name] for name in key.split("+")) for key in drawn}
    assert volumes(tmp_path, {"a.nii": IMAGE}, labels) == pytest.approx(expected)


def test_a_site_may_keep_one_class_in_a_mask_of_its_own_name_and_value(tmp_path):
    files = {"a_T1w.nii": IMAGE, "a_brainstem.nii": 16 * (LABEL == 3)}
    assert volumes(tmp_path, files, {"brainstem": 16}, ["brainstem"]) == pytest.approx({"brainstem": ML["brainstem"]})


def test_a_mask_inside_another_is_kept_whatever_their_order(tmp_path):
    files = {"a_T1w.nii": IMAGE, "a_lesion.nii": LABEL == 3, "a_oedema.nii": LABEL > 1}
    expected = {"lesion": ML["brainstem"], "oedema": ML["right_hippocampus"]}
    assert volumes(tmp_path, files, classes=["lesion", "oedema"]) == pytest.approx(expected)
