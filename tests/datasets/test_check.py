import json
import shutil
import tracemalloc

import nibabel as nib
import numpy as np
import pytest

import fedpipeline
from fedpipeline.datasets.cohort import find_cohort
from fedpipeline.datasets.inspection import inspect
from fedpipeline.tasks import TISSUE
from tests.phantoms import AFFINE, STROKE_AFFINE, make_site, phantom, save, stroke_phantom, voxels_of

SWAPPED = np.array([0, 1, 3, 2], np.uint8)
LAYOUTS = {
    "Decathlon": ("imagesTr/{}.nii.gz", "labelsTr/{}.nii.gz"),
    "nnU-Net": ("imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii.gz"),
    "BIDS": ("{0}/anat/{0}_T1w.nii.gz", "derivatives/manual/{0}/anat/{0}_space-orig_desc-tissue_dseg.nii.gz"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_public_layout_is_understood(tmp_path, layout):
    names = ["sub-0000", "sub-0001"]
    for seed, name in enumerate(names):
        for pattern, voxels in zip(LAYOUTS[layout], phantom(seed), strict=True):
            save(tmp_path / pattern.format(name), voxels)
    for other in ("derivatives/prep/{0}/anat/{0}_desc-preproc_T1w.nii", "{0}/fmap/{0}_epi.nii", "sourcedata/a.nii"):
        if layout == "BIDS":
            save(tmp_path / other.format(names[0]), phantom()[0])
            (tmp_path / "dataset_description.json").write_text("{}")
    result = fedpipeline.check(tmp_path)
    assert result.problems == []
    assert sorted((case.name, case.label_values) for case in result.cases) == [(name, [1, 2, 3]) for name in names]


def test_a_dataset_json_names_channels_and_label_values(tmp_path):
    image, label = phantom()
    save(tmp_path / "imagesTr/a_0000.nii", 110 - image)
    save(tmp_path / "imagesTr/a_0001.nii", image)
    save(tmp_path / "labelsTr/a.nii", SWAPPED[label])
    labels = {"background": 0, "CSF": 1, "White Matter": 2, "gray_matter": 3}
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T2", "1": "T1"}, "labels": labels}))
    [case] = fedpipeline.check(tmp_path).cases
    assert case.volumes_ml["wm"] == pytest.approx((label == 3).sum() * 0.0015)
    mask = save(tmp_path.parent / "a_dseg.nii.gz", label)
    assert fedpipeline.evaluate(mask, tmp_path / "labelsTr").mean["white matter"]["dice"] == 1


def test_one_pass_names_every_problem_and_training_names_the_same(tmp_path, cli):
    site = make_site(tmp_path / "Zoë's site", range(1, 7))
    (site / "01/01_T1w.nii.gz").write_text("cut off")
    save(site / "01/01_seg.nii.gz", phantom(1)[1] * 2)
    save(site / "02/02_seg.nii.gz", SWAPPED[phantom(2)[1]])
    save(site / "03/03_seg.nii.gz", phantom(3)[1], AFFINE + np.eye(4, k=3) * 5)
    shutil.copy(site / "04/04_seg.nii.gz", site / "04/04_label.nii.gz")
    save(site / "05/05_seg.nii.gz", np.roll(phantom(5)[1], 20, 0))
    save(site / "[b]lonely_seg.nii", phantom()[1])
    checked, trained = cli("check", site), cli("run-federation", "--site", f"a={site}", "--out", tmp_path / "run")
    assert (checked.returncode, trained.returncode) == (1, 1)
    for cause in (
        "cannot be read",
        "values [4, 6]",
        "does not fit a T1",
        "5.0 mm",
        "several files",
        "outside the brain",
    ):
        assert cause in checked.stdout
        assert cause in trained.stderr
    assert "lack a scan or a label: [b]lonely" in checked.stdout
    [row] = [line.split() for line in checked.stdout.splitlines() if line.startswith(" 06")]
    assert row[2:6] + row[-1:] == ["44×24×40", "1×1.5×1", "RAS", "no", "ok"]
    assert not (tmp_path / "run").exists()


def test_a_brain_of_half_size_among_others_and_an_empty_site_are_refused(brain, tmp_path, cli):
    shutil.copytree(brain.parent, tmp_path / "site/a")
    for kind in ("T1w", "seg"):
        source = brain.parent.parent / f"west-02/west-02_{kind}.nii.gz"
        save(tmp_path / f"site/b/{kind}.nii", voxels_of(source), nib.load(source).affine @ np.diag([0.5] * 3 + [1]))
    [problem] = json.loads(cli("check", tmp_path / "site", "--json").stdout)["problems"]
    assert "b/T1w.nii: the brain measures" in problem
    (tmp_path / "empty").mkdir()
    assert "holds 0 scans" in fedpipeline.check(tmp_path / "empty").problems[0]


def test_stroke_is_checked_with_the_sequences_that_are_there(tmp_path):
    scans, label = stroke_phantom()
    for kind, voxels in {"dwi": scans["dwi"], "adc": 40 * scans["ttp"], "msk": (label > 0) * np.uint8(255)}.items():
        save(tmp_path / f"01_{kind}.nii", voxels, STROKE_AFFINE)
    result = fedpipeline.check(tmp_path, task="stroke")
    assert (result.channels, result.classes, result.problems) == (["dwi", "adc"], ["lesion"], [])
    assert "01 has no tmax" in fedpipeline.check(tmp_path, task="stroke", channels=["dwi", "tmax"]).problems[0]


def test_loaded_subjects_take_up_no_memory(tmp_path):
    cohort = find_cohort(make_site(tmp_path, range(20)), TISSUE)
    tracemalloc.start()
    subjects = inspect({"site": cohort}, TISSUE).require_sound().subjects
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < sum(subject.image.nbytes for subject in subjects) / 5


@pytest.mark.parametrize(("name", "task", "count"), [("isles2022", "stroke", 4), ("bonbid_hie", "stroke", 46)])
def test_no_real_stroke_case_is_rejected(real_data, name, task, count):
    result = fedpipeline.check(real_data / name, task=task)
    assert (result.problems, sum(bool(case.volumes_ml) for case in result.cases)) == ([], count)
