"""Which series of a study is read, and which studies are cases."""

import re
import shutil

import numpy as np
import pytest
from pydicom.uid import generate_uid

from fedpipeline.datasets.inputs import find_scans
from fedpipeline.errors import InputError
from fedpipeline.io.volume import read_volume
from fedpipeline.tasks import SHIPPED_TASK, TISSUE, task_named
from tests.dicoms import item, save_series
from tests.phantoms import AFFINE

TINY = np.arange(1, 121).reshape(4, 5, 6)
DIFFUSION = task_named("stroke", classes=["lesion"], channels={"dwi": None, "adc": None})


def timed(techniques, repetition, echo, inversion=None, flip_angle=None, **tags):
    scanning, _, variant = techniques.partition("/")
    times = {"RepetitionTime": repetition, "EchoTime": echo, "InversionTime": inversion, "FlipAngle": flip_angle}
    return {"ScanningSequence": scanning.split(), "SequenceVariant": variant.split(), **times, **tags}


def named(description, *kinds, **tags):
    return {"SeriesDescription": description, "ImageType": ["ORIGINAL", "PRIMARY", *kinds], **tags}


MPRAGE = timed("GR IR/SK SP MP", 2300, 3, 900, 9)


def study(folder, *series, voxels=TINY, **tags):
    for number, own in enumerate(series, 1):
        name = f"{tags.get('StudyInstanceUID', '')}-{{}}"
        save_series(
            folder, voxels * number, AFFINE, number, name=name, **{"SpecificCharacterSet": "ISO_IR 192"} | own | tags
        )


def taken(*paths, task=TISSUE, **options):
    [case] = find_scans(paths, task, **options)
    return [each.handle for each in case.scans(task)]


@pytest.mark.parametrize(
    ("passed_over", "wanted"),
    [
        (named("", ContrastBolusAgent="Dotarem"), named("")),
        (named("t1", ContrastBolusVolume=12), named("t1", ContrastBolusVolume=0, ContrastBolusAgent="NONE")),
        (named("t1 pre", ContrastBolusAgentSequence=[item(CodeMeaning="Gadobutrol")]), named("t1 post")),
        (named("t1", ContrastBolusRoute="IV"), named("t1", ContrastBolusStartTime="000000")),
        (named("T1 C+"), named("T1 pre contrast")),
        (named("T1 après injection"), named("T1 sans injection")),
        (named("T1 mit KM", ContrastBolusAgent="x"), named("T1 ohne KM", ContrastBolusAgent="x")),
        (named("T1 con mdc"), named("T1 senza mdc")),
        (named("T1 造影後"), named("T1 造影前")),
        (named("T1 조영후"), named("T1 조영전")),
        (named("T1 контраст"), named("T1 без контраста")),
        (named("T1c"), named("T1 Gd-")),
        (named("T1+Gd"), named("T1 w/o contrast")),
        (named("t1", "M"), named("t1", "M", "NORM")),
        (named("t1_mprage_ND"), named("t1_mprage")),
        (named("t1", **timed("SE", 4000, 100)), named("t2", **MPRAGE)),
        (named("t1_mp2rage_INV1"), named("t1_mp2rage_UNI_Images") | {"ImageType": ["DERIVED", "PRIMARY"]}),
        (named("t1_memprage", EchoTime=2), named("t1_memprage RMS") | {"ImageType": ["DERIVED", "PRIMARY"]}),
    ],
)
def test_of_two_series_the_plain_t1_is_taken(tmp_path, passed_over, wanted):
    study(tmp_path, passed_over, wanted)
    assert taken(tmp_path, task=SHIPPED_TASK) == ["2"]


@pytest.mark.parametrize(
    "series",
    [
        *map(named, ["Ax SWAN", "3D FIESTA-C", "B-TFE", "sBTFE", "MRA SPGR", "3DTOF", "tfl_b1map", "T1 map"]),
        *map(named, ["t1_mp2rage_INV2", "t1_mp2rage_T1_Images"]),
        named("t1", "T1 MAP"),
        named("t1", "P"),
        named("", **timed("GR/SS SK", 5, 2.4, None, 55)),
        named("t1", **timed("GR/SP", 40, 25, None, 15)),
        named("", **timed("GR/SP", 22, 3.6, None, 18), AngioFlag="Y"),
        named("t1", SequenceName="*tfi3d1"),
        named("t1_mp2rage", **timed("GR IR/MP", 5000, 3, 700, 4)),
        named("t1_mp2rage", **timed("GR IR/MP", 5000, 3, 2500, 5)),
        named("", **timed("EP", 2000, 30)),
    ],
    ids=lambda series: series["SeriesDescription"],
)
def test_a_look_alike_is_never_taken_for_a_t1(tmp_path, series):
    study(tmp_path, series)
    with pytest.raises(InputError, match="no MR series that fits"):
        taken(tmp_path, task=SHIPPED_TASK)


def test_tags_alone_tell_the_sequences_and_a_dual_echo_gives_both(tmp_path):
    tags = timed("SE IR", 9000, 120, 2500), MPRAGE | {"ContrastBolusAgent": "x"}, timed("SE", 500, 12)
    study(tmp_path, *(named("", **each) for each in tags))
    for echo in (12, 100):
        save_series(tmp_path, TINY, AFFINE, 4, name=f"{echo}-{{}}", **named("pd+t2", **timed("SE", 3000, echo)))
    task = task_named("custom", channels=dict.fromkeys(["flair", "t1ce", "t1", "pd", "t2"]))
    assert taken(tmp_path, task=task) == ["1", "2", "3", "4.1", "4.2"]


@pytest.mark.parametrize("exponential", [named("eADC"), named("ADC", "EADC"), named("Exponential Apparent Diffusion")])
def test_an_exponential_adc_is_not_the_adc(tmp_path, exponential):
    study(tmp_path, named("dwi"), exponential)
    with pytest.raises(InputError, match="no MR series that fits as its adc"):
        taken(tmp_path, task=DIFFUSION)


def test_echoes_give_the_first_and_each_can_be_chosen(tmp_path):
    for echo in (4, 2, 1, 3):
        files = save_series(tmp_path, TINY, AFFINE, 7, name=f"{echo}-{{}}", EchoTime=echo)
    assert taken(tmp_path) == taken(tmp_path, series="7") == ["7.1"]
    assert taken(tmp_path, series="7.3") == taken(files[0]) == ["7.3"]


def test_the_advice_for_several_series_or_none_works(tmp_path):
    for run in (1, 2):
        save_series(tmp_path / "t1", TINY * run, AFFINE, 5, name=f"{run}-{{}}", SeriesInstanceUID=f"1.5.{run}")
    with pytest.raises(InputError, match="several series") as failure:
        taken(tmp_path / "t1")
    assert taken(tmp_path / "t1", series=re.search(r"--series ([\d.]+\d)", str(failure.value))[1]) == ["5.1"]

    study(tmp_path / "stroke", named("dwi"), named("Karte"))
    with pytest.raises(InputError, match="--series adc=NUMBER"):
        taken(tmp_path / "stroke", task=DIFFUSION)
    assert taken(tmp_path / "stroke", task=DIFFUSION, series="adc=2") == ["1", "2"]


@pytest.mark.parametrize("form", ["again", "with new UIDs", "in another folder", "a UID for each slice"])
def test_repeated_slices_give_one_volume(tmp_path, form):
    if form == "a UID for each slice":
        save_series(tmp_path, TINY, AFFINE, edit=lambda each: each.update({"SeriesInstanceUID": generate_uid()}))
    else:
        save_series(tmp_path / "scan", TINY, AFFINE)
        tags = {"SeriesInstanceUID": "1.9"} if form == "with new UIDs" else {}
        folder = tmp_path / ("scan (1)" if form == "in another folder" else "scan")
        save_series(folder, TINY, AFFINE, name="again{}", **tags)
    [case] = find_scans([tmp_path], TISSUE)
    np.testing.assert_array_equal(read_volume(*case.scans(TISSUE)).voxels, TINY)


def test_a_copy_among_the_folders_of_its_studys_series_is_no_second_case(tmp_path):
    for folder, number, description in (("1", 1, "t2"), ("2", 2, "t1"), ("3", 2, "t1")):
        save_series(tmp_path / "07" / folder, TINY, AFFINE, number, SeriesDescription=description)
    assert [case.name for case in find_scans([tmp_path], TISSUE)] == ["07"]


def test_each_visit_is_a_case_and_sequences_of_two_are_never_paired(tmp_path):
    for folder, later in (("t1", named("t1")), ("stroke", named("adc"))):
        study(tmp_path / folder, later, StudyInstanceUID="1.1", StudyDate="20230101")
        earlier = named("dwi") if folder == "stroke" else later
        study(tmp_path / folder, earlier, StudyInstanceUID="1.2", StudyDate="20200101")
    cases = find_scans([tmp_path / "t1"], TISSUE)
    assert [(each.name, each.scans(TISSUE)[0].when[0]) for each in cases] == [
        ("t1_ses-1", "20200101"),
        ("t1_ses-2", "20230101"),
    ]
    cases = find_scans([tmp_path / "stroke"], DIFFUSION)
    assert [each.files.keys() & DIFFUSION.channels for each in cases] == [{"dwi"}, {"adc"}]

    shutil.copytree(tmp_path / "stroke", tmp_path / "t1", dirs_exist_ok=True, ignore=shutil.ignore_patterns("1.1*"))
    unused = []
    assert [each.name for each in find_scans([tmp_path / "t1"], TISSUE, on_unused=unused.append)] == ["t1"]
    assert "'dwi'" in str(*unused)
