"""A federation file is read as its author meant it."""

import unicodedata

import pytest

import fedpipeline
from fedpipeline.errors import UsageError
from fedpipeline.runs.defaults import checked
from fedpipeline.runs.federation_spec import given_settings
from tests.phantoms import phantom, save

SITES = "sites:\n  north: north\n  south: south\n  west: west\n"


def settings_of(folder, text):
    (file := folder / "federation.yaml").write_text(text, encoding="utf-8")
    return checked(given_settings(file, {}), file)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("deadline: none\nstart_from: None\npatience: none", ""),
        ("deadline: 60\nquorum: All", "deadline: 60\nquorum: 3"),
        ("strategy: FedAvg\ntask: Tissue\npreset: Compact\nplanes: [Axial]", "planes: [axial]"),
        ("strategy: Trimmed-Mean", "strategy: trimmed_mean"),
        ("classes: [CSF, GM, WM]", "classes: [csf, gm, wm]"),
        ("classes: CSF, GM, WM", "classes: [csf, gm, wm]"),
        ("start_from: Shipped", "start_from: shipped"),
        (
            "  a:\n    labels:\n      CSF: 4\n      Gray Matter: 3, 42\n      Background: Other",
            "  a: {labels: {csf: 4, gm: [3, 42], background: other}}",
        ),
        ('  null: "scans\\north\\t1\\Users\\x"', "  'null': scans/north/t1/Users/x"),
        ('  "Zo\\xEB": "scans\\\\north"', "  Zoë: scans/north"),
    ],
)
def test_a_setting_is_read_as_meant(tmp_path, typed, clean):
    assert settings_of(tmp_path, SITES + typed) == settings_of(tmp_path, SITES + clean)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("rounds: 1.000", "Write 1000, or 1"),
        ("\ta: b", "Indent with spaces"),
        ("  a:\n    labels:\n      gm: 1,000", "labels.gm"),
        ("  a: {labels: {gm: 1, GM: 2}}", "names 'GM'"),
    ],
)
def test_an_ambiguous_setting_is_refused(tmp_path, typed, cause):
    with pytest.raises(UsageError, match=cause):
        settings_of(tmp_path, SITES + typed)


def test_a_stored_name_with_a_tab_is_read_back(tmp_path):
    settings = settings_of(tmp_path, 'sites:\n  a: {path: a, train: ["b\\x09c"]}')
    assert settings_of(tmp_path, settings.as_yaml()).sites["a"].train == ["b\tc"]


def test_typed_accents_find_the_names_that_macos_stored(tmp_path):
    stored = unicodedata.normalize("NFD", "Zoë")
    for suffix, voxels in zip(("T1w", "seg"), phantom(), strict=True):
        save(tmp_path / stored / f"{stored}_{suffix}.nii", voxels)
    (file := tmp_path / "federation.yaml").write_text("sites:\n  a: {path: Zoë, train: [Zoë]}", encoding="utf-8")
    assert [(case.use, case.problems) for case in fedpipeline.check(file).cases] == [("train", [])]
