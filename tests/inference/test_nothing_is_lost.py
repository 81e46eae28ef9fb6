"""What `segment` does where its output meets another call's, a user's files or a full disk."""

import csv
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import nibabel as nib
import numpy as np
import pydicom
import pytest
from PIL import Image, PngImagePlugin

import fedpipeline
from fedpipeline.errors import DiskFullError, UsageError
from fedpipeline.inference.model import Model
from fedpipeline.machine import shipped_bundle
from tests.dicoms import save_series
from tests.disks import small_disk
from tests.phantoms import AFFINE, phantom, save, voxels_of

EVERYTHING = {"overlay": True, "probabilities": True}


@pytest.fixture(autouse=True, scope="module")
def remembered_predictions():
    """Each model is loaded once and predicts each image once. The phantoms, though tiny, pass the quality check."""
    models, predictions, predict = {}, {}, Model.predict

    def load(folder):
        return models.get(folder) or models.setdefault(folder, Model(folder))

    def remember(self, scans, *others):
        key = (self.digest, scans[0].path, scans[0].voxels.tobytes())
        return predictions.get(key) or predictions.setdefault(key, predict(self, scans, *others))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedpipeline.inference.segmentation.Model", load)
        patch.setattr(Model, "predict", remember)
        patch.setattr("fedpipeline.inference.outputs.quality_problem", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Three patients' scans of one name."""
    folder = tmp_path_factory.mktemp("scans")
    return [save(folder / f"{seed}/01.nii", phantom(seed)[0]) for seed in range(3)]


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    save_series(folder := tmp_path_factory.mktemp("dicom") / "01", phantom()[0].clip(0), AFFINE)
    return folder


@pytest.fixture(scope="module")
def every_file(series, tmp_path_factory, remembered_predictions):
    fedpipeline.segment(series, folder := tmp_path_factory.mktemp("masks"), **EVERYTHING)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def segment_at_once(scans, out, monkeypatch):
    """Every call has chosen its place before any of them writes."""
    barrier, predict = Barrier(len(scans), timeout=60), Model.predict
    with monkeypatch.context() as patch, ThreadPoolExecutor(len(scans)) as pool:
        patch.setattr(Model, "predict", lambda *arguments: (predict(*arguments), barrier.wait())[0])
        return list(pool.map(lambda scan: fedpipeline.segment(scan, out)[0], scans))


def test_calls_at_once_on_scans_of_one_name_each_get_their_own_masks_and_row(scans, tmp_path, monkeypatch):
    results = segment_at_once([*scans, scans[0]], tmp_path, monkeypatch)
    rows = rows_of(tmp_path / "volumes.csv")
    assert sorted(rows) == sorted({each.case for each in results}) == ["01", "01-2", "01-3"]
    for scan, result in zip([*scans, scans[0]], results, strict=True):
        [alone] = fedpipeline.segment(scan)
        np.testing.assert_array_equal(voxels_of(result.mask), alone.image.dataobj)
        np.testing.assert_array_equal(voxels_of(result.others[0]), alone.structures.dataobj)
        assert rows[result.case]["grey_matter_ml"] == f"{alone.volumes['gm']:.2f}"
        assert fedpipeline.segment(scan, tmp_path)[0].mask == result.mask
    assert not list(tmp_path.glob(".*"))


def test_patients_that_an_anonymiser_gave_the_same_identifiers_get_a_mask_each(series, every_file, tmp_path):
    for path in shutil.copytree(series, other := tmp_path / "01").iterdir():
        image = pydicom.dcmread(path)
        image.PixelData = image.pixel_array[::-1].tobytes()
        image.save_as(path)
    out = shutil.copytree(every_file, tmp_path / "masks")
    assert fedpipeline.segment(other, out)[0].case == "01-2"
    assert list(rows_of(out / "volumes.csv")) == ["01", "01-2"]


def test_of_two_calls_at_once_for_one_file_the_second_is_refused(scans, tmp_path, monkeypatch):
    results = dict(zip(scans[:2], segment_at_once(scans[:2], tmp_path / "m.nii", monkeypatch), strict=True))
    first, second = sorted(results, key=lambda scan: not results[scan].mask)
    assert "Give each its own --out" in results[second].problem
    np.testing.assert_array_equal(voxels_of(tmp_path / "m.nii"), fedpipeline.segment(first)[0].image.dataobj)


def test_a_file_that_is_saved_while_the_model_runs_is_kept(scans, tmp_path, monkeypatch):
    out, predict = tmp_path / "m.nii", Model.predict
    monkeypatch.setattr(Model, "predict", lambda *arguments: (out.write_text("mine"), predict(*arguments))[1])
    assert "would be lost" in fedpipeline.segment(scans[0], out)[0].problem
    assert contents(tmp_path) == {"m.nii": b"mine"}


@pytest.mark.parametrize(
    "ending", ["dseg.nii.gz", "desc-structures_dseg.nii.gz", "label-gm_probseg.nii.gz", "dseg.png", "dseg.dcm"]
)
@pytest.mark.parametrize("kind", ["cut off", "text", "dangling link", "folder"])
def test_whatever_is_in_the_place_of_an_output_is_kept(series, every_file, tmp_path, ending, kind):
    path, whole = tmp_path / f"01_{ending}", (every_file / f"01_{ending}").read_bytes()
    match kind:
        case "dangling link":
            path.symlink_to("not fetched")
        case "folder":
            path.mkdir()
        case _:
            path.write_bytes(whole[: len(whole) * 3 // 4] if kind == "cut off" else b"my notes\n" * 99)
    before = path.lstat()
    [result] = fedpipeline.segment(series, tmp_path, **EVERYTHING)
    assert result.problem.startswith(str(path))
    assert "would be lost" in result.problem
    assert (path.lstat().st_ino, path.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert {each.name for each in tmp_path.iterdir()} <= {path.name, "volumes.csv"}


@pytest.mark.parametrize("ending", ["label-gm_probseg.nii.gz", "dseg.png", "dseg.dcm"])
def test_a_file_beside_the_mask_is_replaced_only_while_it_is_unchanged(series, every_file, tmp_path, ending):
    shutil.copytree(every_file, tmp_path, dirs_exist_ok=True)
    assert fedpipeline.segment(series, tmp_path, **EVERYTHING)[0].skipped
    (tmp_path / "01_dseg.nii.gz").unlink()
    assert fedpipeline.segment(series, tmp_path, **EVERYTHING)[0].problem is None
    (tmp_path / "01_dseg.nii.gz").unlink()
    if (path := tmp_path / f"01_{ending}").suffix == ".png":
        with Image.open(path) as picture:
            (tags := PngImagePlugin.PngInfo()).add_text("Software", picture.info["Software"])
            picture.rotate(180).save(path, pnginfo=tags)
    elif path.suffix == ".dcm":
        (seg := pydicom.dcmread(path)).SeriesDescription = "checked"
        seg.save_as(path)
    else:
        nib.Nifti1Image(voxels_of(path).round(), None, nib.load(path).header).to_filename(path)
    edited = path.read_bytes()
    assert "was changed since" in fedpipeline.segment(series, tmp_path, **EVERYTHING)[0].problem
    assert path.read_bytes() == edited


def test_another_scans_overlay_or_structures_never_count_as_done(scans, tmp_path):
    fedpipeline.segment(scans[0], tmp_path / "m.nii", overlay=True)
    first = contents(tmp_path)
    fedpipeline.segment(scans[1], tmp_path / "m.nii")
    [own] = fedpipeline.segment(scans[1], tmp_path / "m.nii", overlay=True)
    assert contents(tmp_path)["m.png"] != first["m.png"]
    fedpipeline.segment(scans[0], tmp_path / "m.nii.gz")  # its structures have the same name
    assert fedpipeline.segment(scans[1], tmp_path / "m.nii")[0].volumes == own.volumes


@pytest.mark.parametrize("suffix", [".mgz", ".MGZ", ".nrrd"])
def test_a_rerun_knows_its_mask_in_any_format(scans, tmp_path, suffix):
    (out := tmp_path / f"m{suffix}").touch()  # as `mktemp` leaves it
    outcomes = [fedpipeline.segment(scan, out)[0] for scan in (scans[0], scans[0], scans[1])]
    assert [(each.problem, each.skipped) for each in outcomes] == [(None, False), (None, True), (None, False)]
    assert outcomes[0].volumes == pytest.approx(outcomes[1].volumes)
    out.write_bytes(cut := out.read_bytes()[:-300])
    assert "would be lost" in fedpipeline.segment(scans[0], out)[0].problem
    assert out.read_bytes() == cut


def test_a_users_table_of_values_is_kept_and_does_not_speak_for_our_mask(scans, tmp_path, cli):
    (tmp_path / "dseg.tsv").write_text(theirs := "index\tname\n1\tGray Matter\n2\tWhite Matter\n3\tCSF\n")
    assert "01_dseg.tsv" in cli("segment", scans[0], "--out", tmp_path).stderr
    assert (tmp_path / "dseg.tsv").read_text() == theirs
    assert (tmp_path / "01_dseg.tsv").read_text().splitlines()[1].startswith("1\tCSF\t")


SAVED = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "a remark in Windows' encoding": lambda text: text.replace(",ok", ",ok (Müller)").encode("cp1252"),
    "a remark in our cell": lambda text: text.replace(",ok", ",ok (Müller)").encode(),
    "a remark after the row": lambda text: text.replace(",ok", ",ok,moved").encode(),
    "a further column": lambda text: text.replace("quality", "quality,age").replace(",ok", ",ok,71").encode(),
    "a typed volume": lambda text: text.replace("01,,", "01,12.34,").encode(),
    "a title": lambda text: f"Study 7\r\n\r\n{text}".encode(),
    "rows without a case": lambda text: f"{text},first\r\n,second\r\n".encode(),
    "a case twice": lambda text: (text + text.splitlines(keepends=True)[1]).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("as_new_file", [False, True])
def test_a_table_that_a_user_saved_is_left_alone_and_the_rows_go_beside_it(scans, tmp_path, cli, saved, as_new_file):
    fedpipeline.segment(scans[0], tmp_path)
    first, content = rows_of(table := tmp_path / "volumes.csv"), SAVED[saved](table.read_bytes().decode())
    if as_new_file:
        table.unlink()
    table.write_bytes(content)
    done = cli("segment", scans[0], "--out", tmp_path)
    assert (done.returncode, table.read_bytes()) == (0, content)
    assert f"The rows are in {tmp_path / 'volumes-2.csv'}" in done.stderr
    assert rows_of(tmp_path / "volumes-2.csv") == first


def test_later_calls_fill_one_table_beside_the_users_and_say_so_once(scans, tmp_path):
    (tmp_path / "volumes.csv").write_text("my own list")
    named = [shutil.copy(scans[1], tmp_path / name) for name in ("=SUM(A1).nii", "<b>x.nii")]
    results = [*fedpipeline.segment(scans[0], tmp_path), *fedpipeline.segment(named, tmp_path)]
    assert [len(each.notes) for each in results] == [1, 1, 0]
    assert {each.table.name for each in results} == {"volumes-2.csv"}
    assert set(rows_of(tmp_path / "volumes-2.csv")) == {"01", "'=SUM(A1)", "<b>x"}


def test_a_copy_of_our_table_goes_on_and_is_kept_whole_before_a_row_is_replaced(scans, tmp_path):
    [result] = fedpipeline.segment(scans[0], tmp_path)
    (tmp_path / "copy").write_bytes(typed := result.table.read_bytes().replace(b",ok", b",failed: motion"))
    (tmp_path / "copy").replace(result.table)
    with pytest.raises(UsageError, match="not this model's table"):
        fedpipeline.segment(scans[0], tmp_path, model=shipped_bundle("threshnet"))
    nib.Nifti1Image(voxels_of(result.mask).clip(0, 2), None, nib.load(result.mask).header).to_filename(result.mask)
    added, corrected = (fedpipeline.segment(scan, tmp_path)[0] for scan in (scans[1], scans[0]))
    assert (added.notes, corrected.others[-1].name) == ((), "volumes-earlier.csv")
    assert corrected.others[-1].read_bytes().startswith(typed)
    rows = rows_of(tmp_path / "volumes.csv")
    assert (list(rows), rows["01"]["white_matter_ml"]) == (["01", "01-2"], "0.00")


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mgz", ".mha", ".nrrd"])
def test_a_full_disk_is_named_and_leaves_the_earlier_files_whole(scans, tmp_path, suffix):
    fedpipeline.segment(scans[1], tmp_path / f"sized/m{suffix}", model=(model := shipped_bundle("threshnet")))
    fedpipeline.segment(scans[0], out := tmp_path / f"out/m{suffix}", model=model)
    before, needed = contents(out.parent), (tmp_path / f"sized/m{suffix}").stat().st_size
    with small_disk(needed - 100), pytest.raises(DiskFullError, match=f"^{out.parent} .* its disk .* is full"):
        fedpipeline.segment(scans[1], out, model=model)
    assert contents(out.parent) == before


def test_no_file_of_a_case_is_replaced_if_its_last_does_not_fit(scans, tmp_path):
    fedpipeline.segment(scans[0], tmp_path / "m.nii")
    before = contents(tmp_path)
    with small_disk(len(before["m.nii"]) // 2), pytest.raises(DiskFullError):
        fedpipeline.segment(scans[1], tmp_path / "m.nii")
    assert contents(tmp_path) == before


def test_a_full_temporary_disk_is_not_blamed_on_a_compressed_series(tmp_path):
    save_series(tmp_path, phantom()[0].clip(0), AFFINE, syntax=pydicom.uid.JPEGLSLossless)
    with small_disk(100), pytest.raises(DiskFullError, match=r"is full.* set TMPDIR"):
        fedpipeline.segment(tmp_path)
