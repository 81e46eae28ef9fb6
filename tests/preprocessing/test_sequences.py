from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from fedpipeline.datasets.cohort import find_cohort, load_record
from fedpipeline.errors import InputError
from fedpipeline.io.volume import Volume, read_volume
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import conform, conform_label, restore
from fedpipeline.preprocessing.coregistration import movement
from fedpipeline.simulation.hospitals import simulate_hospital
from fedpipeline.tasks import task_named
from tests.phantoms import STROKE_AFFINE, dice, make_spes, save, stroke_phantom

STROKE = task_named(
    "stroke", channels=dict.fromkeys(["dwi", "tmax", "ttp"]), classes=["penumbra", "core"], rule="tmax > 6"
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


@pytest.mark.parametrize(
    ("name", "factor", "unit", "wrong_unit"),
    [("tmax", 100, "cs", "s"), ("ttp", 100, "cs", "s"), ("adc", 100, "10^-5 mm^2/s", "mm2/s")],
)
def test_a_map_in_an_unusual_unit_is_refused_until_the_right_one_is_stated(tmp_path, name, factor, unit, wrong_unit):
    usual = SCANS | {"adc": SCANS["dwi"] / 250}
    scans = usual | {name: Volume(usual[name] * factor, STROKE_AFFINE, tmp_path / "map.nii")}
    with pytest.raises(InputError, match=r"fits none of the usual units.*map.json"):
        conformed(scans)
    (tmp_path / "map.json").write_text(f'{{"Units": "{wrong_unit}"}}')
    with pytest.raises(InputError, match="in its stated unit"):
        conformed(scans)
    (tmp_path / "map.json").write_text(f'{{"Units": "{unit}"}}')
    np.testing.assert_allclose(conformed(scans)[0], conformed(usual)[0], atol=1e-5)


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
    assert dice(restore(ClassMaps.of_label(label), geometry) == 2, LABEL == 2) > 0.98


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
    task = task_named(
        "stroke", channels={"adc": "*ADC_ss.nii", "z": "Zmap_*.nii"}, label="*_lesion.nii", classes=["lesion"]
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


def rigid(degrees, shift, centre):
    turn = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return nib.affines.from_matvec(turn, centre - turn @ centre + shift)


def assert_found(first, second):
    """The head moves between the scans, and the scanner's grid stays."""
    brain = first.voxels > 0
    places = nib.affines.apply_affine(first.affine, np.argwhere(brain)[::50])
    move = rigid([5, -3, 4], [4, -5, 3], places.mean(0))
    to_source = np.linalg.inv(second.affine) @ np.linalg.inv(move) @ second.affine
    moved = replace(second, voxels=ndimage.affine_transform(second.voxels, to_source, order=1))
    error = nib.affines.apply_affine(movement(moved, first, brain) - move, places)
    assert np.linalg.norm(error, axis=1).mean() < 1
    task = replace(STROKE, channels={"dwi": None, "other": None})
    still, undone = (conform([first, each], task)[0][1].ravel() for each in (second, moved))
    assert np.corrcoef(still, undone)[0, 1] > 0.97
    rimless = replace(second, voxels=second.voxels * ndimage.binary_erosion(brain))
    assert movement(rimless, first, brain) is None


def test_a_sequence_that_moved_is_aligned_and_one_that_did_not_is_left(tmp_path):
    case = simulate_hospital("west", tmp_path, STROKE) / "west-01"
    assert_found(*(read_volume(case / f"west-01_{name}.nii.gz") for name in ("dwi", "ttp")))


def test_a_real_adc_that_moved_is_aligned(real_data):
    adc, dwi = map(read_volume, sorted(real_data.glob("isles2022/sub-strokecase0001/*/dwi/*")))
    assert_found(dwi, adc)


@pytest.mark.parametrize(
    ("task", "name", "normalised"),
    [
        *(("stroke", name, True) for name in ("T2w", "t1ce", "FLAIR", "T1Gd", "PDw")),
        ("stroke", "z_adc", False),
        ("custom", "stir", True),
        ("custom", "listed", False),
        ("custom", "CBF", False),
    ],
)
def test_sequences_are_normalised_but_for_known_maps_and_those_listed(task, name, normalised):
    task = task_named(task, channels={name: None}, quantitative=["listed"])
    usual, raised = (conform([Volume(SCANS["dwi"] * k, STROKE_AFFINE, Path(name))], task)[0] for k in (1, 30))
    assert np.allclose(usual, raised, atol=1e-5) == normalised


def test_a_z_scored_sequence_looks_like_the_scanners_own():
    scan = SCANS["dwi"].copy()
    scan[20, 22, 5] = 0.1  # as in real scans, the darkest voxel is near zero
    z_scored = np.where(scan > 0, (scan - scan[scan > 0].mean()) / scan[scan > 0].std(), 0)
    np.testing.assert_allclose(conformed({"flair": z_scored})[0], conformed({"flair": scan})[0], atol=0.01)
