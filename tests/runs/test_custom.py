"""`task: custom`, from a short file to masks."""

import csv
import json
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import yaml

import fedpipeline
from fedpipeline.tasks import CUSTOM, TASKS
from tests.dicoms import save_series
from tests.phantoms import (
    STRUCTURE_AFFINE,
    STRUCTURES,
    dice,
    make_structure_site,
    save,
    structure_phantom,
    voxels_of,
)

IMAGE, LABEL = structure_phantom(20)


def write(folder, **settings):
    (file := folder / "federation.yaml").write_text(yaml.safe_dump(settings))
    return file


def test_sites_that_each_drew_a_part_train_one_model_of_all_with_left_and_right_apart(custom_run, tmp_path):
    flipped = STRUCTURE_AFFINE @ np.diag([-1, 1, 1, 1])
    scans = save(tmp_path / "ras.nii", IMAGE, STRUCTURE_AFFINE), save(tmp_path / "las.nii", IMAGE[::-1], flipped)
    results = fedpipeline.segment(scans, tmp_path / "masks", model=custom_run.path)
    for result, truth in zip(results, (LABEL, LABEL[::-1]), strict=True):
        assert result.problem is None
        assert min(dice(voxels_of(result.mask) == value, truth == value) for value in (1, 2, 3)) > 0.85
    with (tmp_path / "masks/volumes.csv").open() as file:
        assert next(csv.reader(file)) == ["case", *(f"{name}_ml" for name in STRUCTURES), "quality"]


def test_each_site_is_scored_on_what_it_drew_as_evaluate_scores_it(custom_run, custom_file, tmp_path):
    scored = {
        name: {key[5:]: value for key, value in site["federated"]["unet"].items() if key.startswith("dice_")}
        for name, site in custom_run.metrics["sites"].items()
    }
    both = "left_hippocampus+right_hippocampus"
    assert [list(each) for each in scored.values()] == [["brainstem"], STRUCTURES[:2], [both, "brainstem"]]
    [name] = yaml.safe_load((custom_run.path / "federation.yaml").read_text())["sites"]["west"]["validate"]
    fedpipeline.segment(custom_file.parent / "west" / name, tmp_path, model=custom_run.path)
    mean = fedpipeline.evaluate(tmp_path, custom_file).mean
    assert mean["left hippocampus + right hippocampus"]["dice"] == pytest.approx(scored["west"][both], abs=0.002)
    assert scored["west"][both] > 0.85
    assert custom_run.metrics["unlearned"] == []


def test_a_dicom_seg_has_each_structures_code_side_and_colour(custom_run, tmp_path):
    save_series(tmp_path / "01", IMAGE, STRUCTURE_AFFINE)
    fedpipeline.segment(tmp_path / "01", tmp_path / "out", model=custom_run.path)
    segments = pydicom.dcmread(tmp_path / "out/01_dseg.dcm").SegmentSequence
    types = [each.SegmentedPropertyTypeCodeSequence[0] for each in segments]
    assert [each.CodeMeaning for each in types] == ["Hippocampus", "Hippocampus", "Brain Stem"]
    assert [each.SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning for each in types[:2]] == ["Left", "Right"]


@pytest.mark.parametrize(
    ("image", "cause"),
    [(np.tile(IMAGE, (1, 3, 1)), "the model was trained on"), (np.where(LABEL > 0, 100, IMAGE), "far less than")],
)
def test_a_scan_of_another_region_or_without_the_structures_is_not_ok(custom_run, tmp_path, image, cause):
    [result] = fedpipeline.segment(save(tmp_path / "a.nii", image, STRUCTURE_AFFINE), model=custom_run.path)
    assert cause in result.problem


def test_fine_tuning_on_one_class_keeps_the_grid_and_the_other_classes(custom_run, tmp_path):
    site = make_structure_site(tmp_path / "site", [11, 12], (0, 0, 16))
    file = write(tmp_path, sites={"a": {"path": str(site), "labels": {"brainstem": 16}}})
    tuned = fedpipeline.run_federation(file, start_from=custom_run.path, rounds=4, out=tmp_path / "run")
    assert yaml.safe_load((tuned.path / "federation.yaml").read_text())["planes"] == ["coronal"]
    [result] = fedpipeline.segment(save(tmp_path / "a.nii", IMAGE, STRUCTURE_AFFINE), model=tuned.path)
    assert min(dice(np.asarray(result.image.dataobj) == value, value == LABEL) for value in (1, 2, 3)) > 0.85


@pytest.mark.parametrize("validate", [["03"], []])
def test_a_class_that_was_not_learned_is_named_and_no_mask_is_ok(tmp_path, cli, validate):
    site = make_structure_site(tmp_path / "site", [1, 2, 3])
    for seed, path in enumerate(sorted(site.glob("*/*_seg.nii.gz"))):  # specks that the scans do not show
        label = voxels_of(path)
        label[(label == 0) & (np.random.default_rng(seed).random(label.shape) < 0.002)] = 4
        save(path, label, STRUCTURE_AFFINE)
    settings = {"classes": [*STRUCTURES, "specks"], "rounds": 8, "batch_size": 8, "planes": ["coronal"]}
    file = write(tmp_path, task="custom", sites={"a": {"path": "site", "validate": validate}}, **settings)
    done = cli("run-federation", file, "--out", tmp_path / "run")
    assert done.returncode == 0
    for text in (done.stdout, (tmp_path / "run/report.html").read_text()):
        assert "The model did not learn specks (Dice under 0.1)" in text
    assert cli("segment", site / "01", "--model", tmp_path / "run", "--out", tmp_path / "masks").returncode == 1
    assert "did not learn specks" in (tmp_path / "masks/volumes.csv").read_text()


def test_255_classes_with_long_names_reach_every_output(tmp_path, cli):
    names = [f"parcel_{number}_{'of_a_very_long_name_' * (60 if number < 3 else 1)}end" for number in range(1, 256)]
    label = np.arange(256, dtype=np.uint8).reshape(8, 4, 8).repeat(3, 0).repeat(2, 1).repeat(3, 2)
    image = 100 + label.astype(np.int16) * 10
    save_series(tmp_path / "site/01/DICOM", image, STRUCTURE_AFFINE)
    save(tmp_path / "site/01/seg.nii", label, STRUCTURE_AFFINE)
    flags = "--channels", "t1", "--classes", ",".join(names)
    [case] = json.loads(cli("check", tmp_path / "site", *flags, "--json").stdout)["cases"]
    assert case["volumes_ml"] == pytest.approx(dict.fromkeys(names, 0.018))
    run = tmp_path / "run"
    assert (
        cli("run-federation", "--site", f"a={tmp_path / 'site'}", *flags, "--rounds", 1, "--out", run).returncode == 0
    )
    [result] = fedpipeline.segment(tmp_path / "site", tmp_path / "out", model=run, overlay=True, probabilities=True)
    assert (list(result.volumes), len(result.others)) == (names, 257)
    segments = pydicom.dcmread(tmp_path / "out/01_dseg.dcm").SegmentSequence
    assert len({each.SegmentLabel for each in segments}) == 255
    assert len({tuple(each.RecommendedDisplayCIELabValue) for each in segments}) == 255
    for suffix in (".nii", ".nrrd", ".mha"):
        [result] = fedpipeline.segment(tmp_path / "site", tmp_path / f"mask{suffix}", model=run)
        scores = fedpipeline.evaluate(result.mask, result.mask).mean
        assert list(scores) == [name.replace("_", " ") for name in names]


@pytest.mark.parametrize(
    ("values", "flags", "cause"),
    [
        ((1, 2, 9), [], "unknown label values [9]"),
        ((2, 1, 3), [], "left hippocampus on the patient's other side"),
        ((2, 1, 3), ["--task", "stroke", "--channels", "t1"], "left hippocampus on the patient's other side"),
        ((1, 2, 0), [], "No training label marks any brainstem"),
        ((1, 2, 3), ["--channels", "t1,flair"], "has no flair"),
    ],
)
def test_check_and_training_name_the_same_problem(tmp_path, cli, values, flags, cause):
    site, flags = make_structure_site(tmp_path / "site", [1, 2], values), ["--classes", ",".join(STRUCTURES), *flags]
    checked, trained = (
        cli("check", site, *flags),
        cli("run-federation", "--site", f"a={site}", *flags, "--out", site / "r"),
    )
    assert (checked.returncode, trained.returncode) == (1, 1)
    assert cause in checked.stdout
    assert cause in trained.stderr


def test_stroke_too_keeps_left_and_right_apart(tmp_path):
    site = make_structure_site(tmp_path / "site", [1, 2])
    settings = {"channels": ["t1"], "classes": STRUCTURES, "rounds": 6, "steps": 20, "discriminators": "none"}
    run = fedpipeline.run_federation(
        write(tmp_path, task="stroke", **settings), sites={"a": site}, out=tmp_path / "run"
    )
    [result] = fedpipeline.segment(save(tmp_path / "t1.nii", IMAGE, STRUCTURE_AFFINE), model=run.path)
    mask = np.asarray(result.image.dataobj)
    assert min(dice(mask == value, value == LABEL) for value in (1, 2, 3)) > 0.8


def test_a_new_built_in_task_needs_only_its_entry(tmp_path, monkeypatch, cli):
    new = replace(CUSTOM, name="deep", classes=STRUCTURES, sums={"hippocampi": STRUCTURES[:2]})
    monkeypatch.setitem(TASKS, new.name, new)
    site, run = make_structure_site(tmp_path / "site", [1, 2]), tmp_path / "run"
    assert cli("run-federation", "--task", "deep", "--site", f"a={site}", "--rounds", 1, "--out", run).returncode == 0
    results = fedpipeline.segment(site, tmp_path / "masks", model=run, task="deep")
    assert list(results[0].volumes) == [*STRUCTURES, "hippocampi"]
    assert list(fedpipeline.evaluate(tmp_path / "masks", site).mean) == [name.replace("_", " ") for name in STRUCTURES]
