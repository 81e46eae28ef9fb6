from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from fedpipeline.errors import InputError
from fedpipeline.imaging.cohort import find_cohort, load_record
from fedpipeline.imaging.conform import conform, conform_label, restore
from fedpipeline.imaging.volume import Volume
from fedpipeline.tasks import Task
from tests.phantoms import STROKE_AFFINE, dice, make_spes, save, stroke_phantom

STROKE = Task(
    name="stroke", channels=dict.fromkeys(["dwi", "tmax", "ttp"]), classes=["penumbra", "core"], rule="tmax > 6"
)
SCANS, LABEL = stroke_phantom(1)


def conformed(scans, **task):
    volumes = [v if isinstance(v, Volume) else Volume(v, STROKE_AFFINE, Path(name)) for name, v in scans.items()]
    return conform(volumes, replace(STROKE, channels=dict.fromkeys(scans), **task))


@pytest.mark.parametrize(
    ("name", "factor"), [("dwi", 7), ("tmax", 10), ("ttp", 10), ("tmax", 1000), ("adc", 1000), ("adc", 0.001)]
)
def test_units_change_nothing(name, factor):
    scans = SCANS | {"adc": SCANS["dwi"] / 250}
    np.testing.assert_allclose(conformed(scans | {name: scans[name] * factor})[0], conformed(scans)[0], atol=1e-5)


@pytest.mark.parametrize("name", ["tmax", "adc", "z_adc"])
def test_quantitative_maps_keep_their_scale(name):
    usual, raised = (conformed({"dwi": SCANS["dwi"], name: SCANS["tmax"] * factor})[0][1] for factor in (1, 1.5))
    np.testing.assert_allclose(np.sinh(raised), 1.5 * np.sinh(usual), rtol=1e-4)


def test_an_ambiguous_tmax_needs_its_unit_stated(tmp_path):
    spiky = SCANS["tmax"].copy()
    spiky[18:22, 10:34, 3:7] = 70
    scans = SCANS | {"tmax": Volume(spiky, STROKE_AFFINE, tmp_path / "01_tmax.nii.gz")}
    with pytest.raises(InputError, match=r"seconds or in tenths.*01_tmax.json"):
        conformed(scans)
    (tmp_path / "01_tmax.json").write_text('{"Units": "s"}')
    assert 6 * np.sinh(conformed(scans)[0][1].max()) == pytest.approx(70)


def test_a_sequence_that_misses_the_brain_on_the_same_grid_is_refused():
    with pytest.raises(InputError, match="does not overlap"):
        conformed(SCANS | {"ttp": SCANS["ttp"] * (LABEL == 2)})


def test_a_sequence_on_another_grid_is_resampled_to_the_first():
    finer = SCANS["tmax"].repeat(2, 0)[::-1]
    affine = STROKE_AFFINE @ nib.affines.from_matvec(np.diag([-0.5, 1, 1]), [39.25, 0, 0])
    np.testing.assert_allclose(
        conformed(SCANS | {"tmax": Volume(finer, affine, Path("tmax.nii"))})[0], conformed(SCANS)[0], atol=1e-5
    )


def test_paper_slices_are_128_pixels_and_come_back_to_the_grid():
    image, geometry = conformed(SCANS, slice_size=128)
    label = conform_label(LABEL, geometry)
    assert image.shape[:3] == (3, 128, 128)
    assert dice(restore(np.stack([label == value for value in range(3)]), geometry) == 2, LABEL == 2) > 0.98


def test_spes_is_read_as_downloaded_with_the_core_taken_out_of_the_penumbra(tmp_path):
    cohort = find_cohort(make_spes(tmp_path, [1, 10]), STROKE, train=["Nr1"])
    subject = load_record(cohort.train[0], STROKE)
    np.testing.assert_array_equal(subject.truth, LABEL)
    np.testing.assert_array_equal(subject.by_rule, LABEL > 0)
    np.testing.assert_allclose(subject.image, conformed(SCANS)[0], atol=1e-5)
    assert [record["name"] for record in cohort.validate] == ["Nr10"]


def test_spes_is_read_with_a_folder_for_each_image(tmp_path):
    task = replace(STROKE, classes=["lesion"])
    cohort = find_cohort(make_spes(tmp_path, [1, 10], nested=True), task, train=["1"])
    np.testing.assert_array_equal(load_record(cohort.train[0], task).truth, LABEL > 0)


@pytest.mark.parametrize("layout", ["{name}", "{kind}/{name}", "{subject}/{name}"])
def test_patterns_pair_files_whose_names_only_start_alike(tmp_path, layout):
    task = Task(
        name="stroke", channels={"adc": "*ADC_ss.nii", "z": "Zmap_*.nii"}, label="*_lesion.nii", classes=["lesion"]
    )
    names = {"adc": "{}-ADC_ss.nii", "z": "Zmap_{}-ADC_smooth2mm.nii", "label": "{}_lesion.nii"}
    for subject in ("M_1", "M_1_2", "M_10"):
        for kind, name in names.items():
            voxels = ndimage.binary_dilation(LABEL).astype(np.uint8) * 255 if kind == "label" else SCANS["dwi"]
            save(tmp_path / layout.format(kind=kind, subject=subject, name=name.format(subject)), voxels, STROKE_AFFINE)
    records = find_cohort(tmp_path, task, validate=[]).train
    assert [[path.name for path in (*record["image"], record["label"])] for record in records] == [
        [name.format(subject) for name in names.values()] for subject in ("M_1", "M_10", "M_1_2")
    ]
    assert load_record(records[0], task).truth.max() == 1
