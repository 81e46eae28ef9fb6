"""Diffusion as scanners export it, and parametric maps."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fedpipeline
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.errors import InputError
from fedpipeline.io.volume import Volume, read_volume
from fedpipeline.preprocessing.conform import conform
from fedpipeline.tasks import task_named
from tests.dicoms import private, save_mosaic, save_parametric_map, save_series
from tests.phantoms import STROKE_AFFINE, save, stroke_phantom

TASK = task_named("stroke", classes=["lesion"], channels={"dwi": None, "adc": None})
SCANS, LABEL = stroke_phantom(1)
B0 = np.random.default_rng(0).integers(4000, 8000, (4, 5, 6))
ADC = np.random.default_rng(1).uniform(0.5, 1.5, B0.shape)
TRACE = B0 * np.exp(-ADC)
# Each b-value and its image. The directions differ, and their geometric mean is the trace.
ACQUIRED = [(0, B0), *((1000, B0 * np.exp(-ADC * k)) for k in (0.6, 1, 1.4)), (2000, B0 * np.exp(-1.7 * ADC))]
VENDORS = {
    "public": lambda b: {"DiffusionBValue": float(b)} if b else {},
    "Siemens": lambda b: {"edit": private("SIEMENS MR HEADER", 0x19, 0x0C, "IS", b)},
    "Siemens, by name": lambda b: {"SequenceName": f"*ep_b{b}#1"},
    "GE": lambda b: {"edit": private("GEMS_PARM_01", 0x43, 0x39, "IS", [b and 10**9 + b, 8, 0, 0], implicit=True)},
    "GE, by its gradient": lambda b: {"edit": partial(shorten_gradient, b_value=b)},
    "Philips": lambda b: {"edit": private("Philips Imaging DD 001", 0x2001, 0x03, "FL", b, implicit=True)},
    "Canon": lambda b: {"ImageComments": f"b={b}(0.445,0.000,0.895)"},
}


def shorten_gradient(dataset, b_value):
    private("GEMS_PARM_01", 0x43, 0x39, "IS", [2000, 8, 0, 0])(dataset)
    private("GEMS_PARM_01", 0x43, 0x30, "SS", 16 if b_value else 14)(dataset)
    for place, share in ((0xBB, 0.6), (0xBC, 0.8), (0xBD, 0)):
        private("GEMS_ACQU_01", 0x19, place, "DS", round(share * (b_value / 2000) ** 0.5, 6))(dataset)


def save_dwi(folder, form):
    if form == "NIfTI":
        save(folder / "dwi.nii.gz", np.stack([image for _, image in ACQUIRED], -1), STROKE_AFFINE)
        (folder / "dwi.bval").write_bytes(b"0 995 1000 1005 2000 \r\n")
        return
    for index, (b, image) in enumerate(ACQUIRED):
        if form == "mosaic":
            save_mosaic(folder / f"{index}.IMA", image.round(), STROKE_AFFINE, b)
        else:
            tags = VENDORS[form](b)
            save_series(folder, image.round(), STROKE_AFFINE, name=f"{index}-{{}}", SeriesDescription="", **tags)


def volumes(folder, task=TASK, series=None):
    [case] = find_scans([folder], task, series=series)
    return [read_volume(each) for each in case.scans(task)]


@pytest.mark.parametrize("form", [*VENDORS, "mosaic", "NIfTI"])
def test_the_trace_and_the_adc_are_computed_from_the_directions(tmp_path, form):
    save_dwi(tmp_path, form)
    for volume, expected in zip(volumes(tmp_path), (TRACE, ADC), strict=True):
        np.testing.assert_allclose(volume.voxels, expected, rtol=2e-3)
        np.testing.assert_allclose(volume.affine, STROKE_AFFINE, atol=1e-3)


def test_the_scanners_own_trace_and_adc_win(tmp_path):
    save_dwi(tmp_path, "Philips")

    def isotropic(dataset):
        VENDORS["Philips"](1000)["edit"](dataset)
        private("Philips Imaging DD 001", 0x2001, 0x04, "CS", "I")(dataset)

    save_series(tmp_path, B0 // 3, STROKE_AFFINE, name="iso{}", SeriesDescription="", edit=isotropic)
    kinds = ["DERIVED", "PRIMARY", "ADC_UNSPECIFIED"]
    save_series(tmp_path, B0 // 7, STROKE_AFFINE, 2, SeriesDescription="DWI", ImageType=kinds, DiffusionBValue=1000.0)
    np.testing.assert_array_equal([each.voxels for each in volumes(tmp_path)], [B0 // 3, B0 // 7])


def test_repeated_baselines_are_averaged_and_a_direction_without_signal_leaves_no_hole(tmp_path):
    for index, (b, image) in enumerate([(0, B0), (0, B0 * 4), (1000, B0), (1000, B0 * (ADC < 1))]):
        save_series(tmp_path, image, STROKE_AFFINE, name=f"{index}-{{}}", DiffusionBValue=float(b))
    task = task_named("stroke", classes=["lesion"], channels=dict.fromkeys(["b0", "b1000", "adc"]))
    for volume, expected in zip(volumes(tmp_path, task), (B0 * 2, B0, np.log(2)), strict=True):
        np.testing.assert_allclose(volume.voxels, expected, rtol=1e-4)


def test_a_series_of_b0_alone_is_no_dwi_but_serves_as_anothers_baseline(tmp_path):
    save_series(tmp_path, B0 * 2, STROKE_AFFINE, 1, SeriesDescription="DWI", DiffusionBValue=0.0)
    with pytest.raises(InputError, match="no MR series that fits as its dwi"):
        volumes(tmp_path)
    save_series(tmp_path, B0, STROKE_AFFINE, 2, SeriesDescription="DWI", DiffusionBValue=1000.0)
    np.testing.assert_allclose(volumes(tmp_path)[1].voxels, np.log(2), rtol=1e-4)


def test_a_dwi_that_is_asked_for_as_the_adc_gives_its_adc_and_a_wrong_number_gives_none(tmp_path):
    save_dwi(tmp_path, "public")
    np.testing.assert_allclose(volumes(tmp_path, series="adc=1")[1].voxels, ADC, rtol=2e-3)
    for series in ("adc=9", "9"):
        with pytest.raises(InputError, match="no MR series that fits as its adc"):
            volumes(tmp_path, series=series)


def test_missing_directions_and_a_wrong_bval_are_refused(tmp_path):
    save_dwi(tmp_path / "dicom", "Siemens")
    next(tmp_path.glob("dicom/2-*")).unlink()
    with pytest.raises(InputError, match="3 directions of diffusion at some places, but 2"):
        volumes(tmp_path / "dicom")
    save_dwi(tmp_path / "nifti", "NIfTI")
    (tmp_path / "nifti/dwi.bval").write_text("0 1000")
    with pytest.raises(InputError, match=r"dwi.bval has 2 b-values, but .* has 5 volumes"):
        volumes(tmp_path / "nifti")


def test_a_site_of_raw_diffusion_is_checked_with_both_channels(tmp_path):
    dwi = SCANS["dwi"].round()
    for b, image in ((0, dwi * 2), (1000, dwi)):
        save_series(tmp_path / "01/DICOM", image, STROKE_AFFINE, name=f"{b}-{{}}", DiffusionBValue=float(b))
    save(tmp_path / "02/dwi.nii", np.stack([dwi * 3, dwi], -1)[::-1], STROKE_AFFINE)
    (tmp_path / "02/dwi.bval").write_text("0 1000")
    for name, label in (("01", LABEL), ("02", LABEL[::-1])):
        save(tmp_path / name / "seg.nii", (label > 0).astype(np.uint8), STROKE_AFFINE)
    result = fedpipeline.check(tmp_path, task="stroke")
    assert (result.channels, result.problems, len(result.cases)) == (["dwi", "adc"], [], 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "quantity", "unit", "factor"),
    [("tmax", "Time To Maximum", "cs", 100), ("adc", "Apparent Diffusion Coefficient", "cm2/s", 1e-5)],
)
def test_a_parametric_map_is_read_in_its_stated_unit(tmp_path, name, quantity, unit, factor):
    usual = {"dwi": SCANS["dwi"].round(), name: SCANS.get(name, SCANS["dwi"] / 250)}
    files = save_series(tmp_path, usual["dwi"], STROKE_AFFINE, SeriesDescription="dwi")
    save_parametric_map(tmp_path / "map", files, usual[name] * factor, quantity, unit)
    task = task_named("stroke", classes=["lesion"], channels=dict.fromkeys(usual))
    expected = conform([Volume(each, STROKE_AFFINE, Path("x")) for each in usual.values()], task)[0]
    np.testing.assert_allclose(conform(volumes(tmp_path, task), task)[0], expected, atol=1e-4)
