import numpy as np
import pytest
import yaml

from benchmarks.prepared import prepared
from fedpipeline.datasets.cohort import find_cohort
from fedpipeline.datasets.inspection import inspect
from fedpipeline.reporting.metrics import overlap_scores
from fedpipeline.runs.federation_spec import FederationSpec
from tests.phantoms import make_spes


def all_subjects(out):
    task = FederationSpec.read(out / "fold-1.yaml", {}, {}).settings.model_task()
    return inspect({"site": find_cohort(out / "sites", task, validate=[])}, task).require_sound().subjects


@pytest.mark.parametrize(("nested", "classes"), [(False, ["penumbra", "core"]), (True, ["lesion"])])
def test_spes_gives_three_folds_of_6_2_2(tmp_path, nested, classes):
    out = prepared(tmp_path / "out", "stroke", "spes", make_spes(tmp_path / "download", range(1, 31), nested=nested))
    folds, tested = [yaml.safe_load((out / f"fold-{number}.yaml").read_bytes()) for number in (1, 2, 3)], set()
    for fold in folds:
        assert [(len(s["train"]), len(s["validate"])) for s in fold["sites"].values()] == [(6, 2)] * 3
        for site in fold["sites"].values():
            tested |= {case.name for case in (out / site["path"]).iterdir()} - {*site["train"], *site["validate"]}
    assert len(tested) == 18
    assert folds[0]["classes"] == classes
    assert {subject.truth.max() for subject in all_subjects(tmp_path / "out")} == {len(classes)}


def test_bonbid_is_read_and_its_rule_scores_as_published(real_data, tmp_path):
    subjects = all_subjects(prepared(tmp_path / "out", "stroke", "bonbid", real_data / "bonbid_hie"))
    dice = [overlap_scores(s.by_rule, s.truth > 0)["dice"] for s in subjects if s.truth.any()]
    assert (len(subjects), len(dice)) == (46, 42)
    assert np.mean(dice) == pytest.approx(0.545, abs=0.001)


def test_isles_2022_is_read_from_bids_in_one_adc_unit(real_data, tmp_path):
    out = prepared(tmp_path / "out", "stroke", "isles2022", real_data / "isles2022")
    medians = [np.median(np.sinh(s.image[1][s.image[1] > 0])) for s in all_subjects(out)]
    assert len(medians) == 4
    assert 0.7 < min(medians) < max(medians) < 1.2
