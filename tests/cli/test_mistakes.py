"""Each mistake gives one message before any training, and leaves earlier results as they were."""

import shutil

import pytest

from fedpipeline.runs.defaults import checked
from fedpipeline.runs.settings_file import read_file
from tests.phantoms import AFFINE, make_site, phantom, save

GOOD = "sites:\n  north: north\n"
CUSTOM = "task: custom\nclasses: [a, b]\nsites:\n  north: {path: north, labels: "


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cut_off_scan(site):
    scan = site / "01/01_T1w.nii.gz"
    scan.write_bytes(scan.read_bytes()[:900])


def moved_label(site):
    save(site / "02/02_seg.nii.gz", phantom(2)[1], AFFINE * [2, 1, 1, 1])


@pytest.mark.parametrize(
    ("text", "damage", "status", "message"),
    [
        (GOOD, shutil.rmtree, 2, "north: no such folder"),
        (GOOD, cut_off_scan, 1, "01_T1w.nii.gz cannot be read"),
        (GOOD, moved_label, 1, "02_seg.nii.gz is on another grid"),
        (GOOD + "round: 3", None, 2, "unknown setting 'round'. Did you mean 'rounds'?"),
        ("sites:\n  north: {path: north, valdate: [01]}", None, 2, "Did you mean 'validate'?"),
        (GOOD + "preset: compat", None, 2, "'compact' or 'paper'"),
        (GOOD + "rounds: 0", None, 2, "`rounds` is '0'"),
        (GOOD + "  north: south", None, 2, "line 3: 'north' is given twice"),
        (GOOD + "format: 2", None, 2, "Upgrade fedpipeline"),
        (GOOD + "matching: fixed", None, 2, "for `task: stroke` only"),
        (GOOD + "task: stroke\nrule: cbf < 3", None, 2, "must compare one of ['dwi', 'tmax', 'ttp']"),
        (GOOD + "task: stroke\nclasses: ['$1+1']", None, 2, "`classes.0` is '$1+1'"),
        (GOOD + "channels: {t1: '$1+1'}", None, 2, "`channels.t1` is '$1+1'"),
        (GOOD + "task: stroke\nstrategy: fedma\nrounds: 5", None, 2, "each of 17 layers"),
        (GOOD + "task: stroke\npreset: papr", None, 2, "'compact' or 'paper'"),
        (GOOD + "task: stroke\nstrategy: fedma\npatience: 2", None, 2, "cannot stop early"),
        ("sites:\n  north: {path: north, start_from: run}", None, 2, "that a site starts from"),
        (GOOD + "task: tisue", None, 2, "must be tissue, structures, stroke or custom"),
        (GOOD + "task: custom", None, 2, "needs `classes`"),
        (GOOD + "task: custom\nclasses: [a]\npreset: paper", None, 2, "has no `paper` preset"),
        (GOOD + "task: custom\nclasses: [a]\nquantitative: [adc]", None, 2, "`quantitative` names 'adc'"),
        (GOOD + f"task: custom\nclasses: {[f'c{n}' for n in range(256)]}", None, 2, "at most 255"),
        (GOOD + "task: custom\nclasses: [a, b, c, pons]", None, 1, "No training label marks any pons"),
        (CUSTOM + "{a: 1, b: 1}}", None, 2, "1 is both a and b. If they are drawn as one, write `a + b: 1`"),
        (CUSTOM + "{a: 1, a + b: 2}}", None, 2, "names a twice"),
        (CUSTOM + "{a + c: 1}}", None, 2, "names 'c', which is none of"),
        (CUSTOM + "{a: 0, b: 1}}", None, 2, "gives a the background's value"),
        (CUSTOM + "{a: 1, b: other}}", None, 2, "only the background can"),
        (CUSTOM + "{a + b: 1, background: other}}", None, 1, "No training label tells a from b"),
        ("rounds: 3", None, 2, "`sites` is missing"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(run, tmp_path, cli, text, damage, status, message):
    site, out = make_site(tmp_path / "north", [1, 2]), shutil.copytree(run.path, tmp_path / "run")
    (tmp_path / "federation.yaml").write_text(text)
    if damage:
        damage(site)
    before = snapshot(tmp_path)
    done = cli("run-federation", tmp_path / "federation.yaml", "--out", out, "--overwrite")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert message in done.stderr
    assert snapshot(tmp_path) == before


def test_a_finished_run_and_a_folder_of_other_things_are_kept(run, federation_file, cli):
    for out, flags, message in ((run.path, [], "finished run"), (federation_file.parent, ["--overwrite"], "neither")):
        before = snapshot(out)
        done = cli("run-federation", federation_file, "--compare", "--out", out, *flags)
        assert done.returncode == 2
        assert message in done.stderr
        assert snapshot(out) == before


def test_a_file_saved_on_windows_is_read_as_typed(tmp_path):
    text = "sites:\r\n  01:\r\n    path: scans\\north\r\n    train: [01, 010, 1e3]\r\n  no: scans/south\r\n"
    (file := tmp_path / "federation.yaml").write_bytes(text.encode("utf-8-sig"))
    sites = checked(read_file(file), file).sites
    assert list(sites) == ["01", "no"]
    assert (sites["01"].path, sites["01"].train) == (tmp_path / "scans/north", ["01", "010", "1e3"])
