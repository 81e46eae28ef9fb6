import json
import shutil
import tempfile

import pytest
import torch
import yaml

import fedpipeline
from fedpipeline.errors import DiskFullError, UsageError
from fedpipeline.federation.progress import Progress
from fedpipeline.runs.federation_spec import FederationSpec
from tests.disks import small_disk
from tests.phantoms import make_site, phantom, save, voxels_of


def weights(run_path):
    return torch.load(run_path / "bundles/refiner/models/model.pt")


def test_the_federation_learns_and_its_scores_are_those_of_segment_and_evaluate(run, federation_file, tmp_path):
    north = yaml.safe_load((run.path / "federation.yaml").read_text())["sites"]["north"]
    case = federation_file.parent / "north" / north["validate"][0]
    fedpipeline.segment(case, tmp_path, model=run.path)
    scores = fedpipeline.evaluate(tmp_path, case).mean
    reported = run.metrics["sites"]["north"]["federated"]["refiner"]
    assert reported["dice_wm"] == pytest.approx(scores["white matter"]["dice"], abs=0.001)
    assert reported["dice_gm"] > 0.9
    assert sorted(north["train"] + north["validate"]) == ["01", "02", "03"]


def test_the_run_folder_is_whole(run):
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert (metrics["format"], metrics["finished"], metrics["simulated"]) == (1, True, False)
    assert ["validation" in record["sites"]["north"] for record in metrics["rounds"]] == [False, True, False, True]
    samples = [site["samples"]["refiner"] for site in metrics["rounds"][0]["sites"].values()]
    assert samples[0] == pytest.approx(2 * samples[1], rel=0.1)
    stored = yaml.safe_load((run.path / "federation.yaml").read_text())
    assert (stored["format"], stored["seed"], stored["versions"]["torch"]) == (
        1,
        0,
        torch.__version__.partition("+")[0],
    )
    report = (run.path / "report.html").read_text()
    assert "&lt;b&gt;[red]x" in report
    assert "<b>" not in report


def test_bundles_hold_no_path_of_this_machine(run):
    for file in (path for path in (run.path / "bundles").rglob("*") if path.is_file()):
        assert str(run.path.parent).encode() not in file.read_bytes()
        assert fedpipeline.__path__[0].encode() not in file.read_bytes()


def test_compare_gives_each_site_its_own_steps_and_the_pool_their_sum(run):
    def steps(state):
        return state["refiner"]["up1.merge.1.num_batches_tracked"]

    alone, pooled = (torch.load(run.path / f"checkpoints/{arm}.pt")["state"] for arm in ("alone", "pooled"))
    assert [steps(models) for models in alone["memory"].values()] == [40, 40]
    assert steps(pooled["models"]) == 80
    for site in run.metrics["sites"].values():
        assert len({site[arm]["refiner"]["dice_gm"] for arm in ("federated", "alone", "pooled")}) == 3


def test_each_site_keeps_the_mean_of_the_shared_model_and_its_own_fine_tuning(run, federation_file, tmp_path):
    assert run.metrics["adapted_models"] == {"north": "adapted/north", "<b>[red]x": "adapted/_b_[red]x"}
    tuned = torch.load(run.path / "checkpoints/adapted.pt")["state"]["memory"]["north"]["refiner"]["head1.weight"]
    shared, adapted = (weights(path)["head1.weight"] for path in (run.path, run.path / "adapted/north"))
    assert not torch.equal(shared, tuned)
    torch.testing.assert_close(adapted, (shared + tuned) / 2)
    [name] = yaml.safe_load((run.path / "federation.yaml").read_text())["sites"]["north"]["validate"]
    fedpipeline.segment(case := federation_file.parent / "north" / name, tmp_path, model=run.path / "adapted/north")
    reported = run.metrics["sites"]["north"]["adapted"]["refiner"]["dice_wm"]
    assert reported == pytest.approx(fedpipeline.evaluate(tmp_path, case).mean["white matter"]["dice"], abs=0.001)
    with pytest.raises(UsageError, match="holds the model that a site starts from"):
        fedpipeline.run_federation(federation_file, start_from=run.path / "adapted/north", out=run.path, overwrite=True)


def test_fine_tuning_an_adapted_model_inherits_its_runs_settings(federation_file, tmp_path):
    (tmp_path / "federation.yaml").write_text("planes: [axial]\n")
    spec = FederationSpec.read(federation_file, {}, {"start_from": tmp_path / "adapted/north"})
    assert spec.settings.planes == ["axial"]


def test_a_run_that_was_interrupted_or_filled_its_disk_resumes_to_the_weights_of_an_unbroken_one(
    run, federation_file, tmp_path
):
    class CtrlC(Progress):
        def round(self, done, loss):
            if done == 2:
                raise KeyboardInterrupt

    class FillDisk(Progress):
        def step(self, site, share):
            if when == "step":
                leave_room(20_000)

        def note(self, text):
            if when in text:
                leave_room(20_000)

    with pytest.raises(KeyboardInterrupt):
        fedpipeline.run_federation(federation_file, out=tmp_path, progress=CtrlC())
    with pytest.raises(UsageError, match="unfinished run with other seed"):
        fedpipeline.run_federation(federation_file, out=tmp_path, seed=1)
    before = json.loads((tmp_path / "metrics.json").read_text())["rounds"]
    for when, folder in (("step", "checkpoints"), ("Writing the bundles", "bundles")):  # noqa: B007
        advice = f"{tmp_path}/{folder}.* its disk .* is full.* goes on from its last whole round"
        with small_disk() as leave_room, pytest.raises(DiskFullError, match=advice):
            fedpipeline.run_federation(federation_file, out=tmp_path, progress=FillDisk())
    with pytest.raises(UsageError, match="is an unfinished run"):
        fedpipeline.segment(federation_file.parent / "north", tmp_path / "masks", model=tmp_path)
    resumed = fedpipeline.run_federation(federation_file, out=tmp_path)
    assert resumed.metrics["rounds"][:2] == before
    torch.testing.assert_close(weights(tmp_path), weights(run.path), rtol=0, atol=0)


def test_a_full_temporary_disk_is_named_with_the_way_to_another(tmp_path):
    site = make_site(tmp_path / "site", [1])
    with small_disk(1000), pytest.raises(DiskFullError, match=f"{tempfile.gettempdir()} .* is full.* set TMPDIR"):
        fedpipeline.run_federation(sites={"only": site}, out=tmp_path / "run")
    assert fedpipeline.check(site).problems == []


def test_overwrite_replaces_a_run_and_keeps_the_users_files(run, tmp_path, cli):
    out = shutil.copytree(run.path, tmp_path / "run")
    shutil.copytree(out / "adapted/north", out / "adapted/north-best")
    shutil.copytree(out / "bundles/refiner", out / "bundles/unet")
    mine = ["notes.txt", "bundles/notes.txt", "bundles/refiner/models/best.pt", "bundles/.20240101.notes"]
    mine += ["checkpoints/best.pt", "checkpoints/federated/site-0/3 copy.pt", "adapted/_b_[red]x/bundles/a.txt"]
    for name in [*mine, "checkpoints/.0123abcd.pooled.pt", "checkpoints/pooled/site-0/.0123abcd.9.pt"]:
        (out / name).write_text("mine")
    copies = [path for name in ("adapted/north-best", "bundles/unet") for path in (out / name).rglob("*.*")]
    before = {path: path.read_bytes() for path in (*copies, *(out / name for name in mine))}
    with pytest.raises(UsageError, match=r"bundles/unet/\S+, which its run did not write"):
        fedpipeline.run_federation(task="custom", out=out, overwrite=True)
    file = tmp_path / "again.yaml"
    file.write_text((run.path / "federation.yaml").read_text().replace("compare: true", "compare: false"))
    done = cli("run-federation", file, "--rounds", 1, "--seed", 1, "--out", out, "--overwrite")
    assert done.returncode == 0
    assert "round 1/1" in done.stderr
    assert "<b>[red]x" in done.stdout
    assert "best thresholds" in done.stdout
    assert before == {path: path.read_bytes() for path in before}
    assert not list(out.glob("checkpoints/*pooled*"))
    assert not (out / "adapted/north/bundles").exists()
    assert not torch.equal(weights(out)["head1.weight"], weights(run.path)["head1.weight"])


def test_one_site_with_one_subject_trains_the_paper_preset(tmp_path, cli):
    case, file = tmp_path / "01", tmp_path / "paper.yaml"
    for ending, voxels in zip(("T1w", "seg"), phantom(shape=(28, 18, 28)), strict=True):
        save(case / f"01_{ending}.nii.gz", voxels)
    file.write_text("preset: paper\nrounds: 1\nlocal_epochs: 1\nsteps: 1\n")
    done = cli("run-federation", file, "--site", f"only={case}", "--out", tmp_path / "run")
    assert done.returncode == 0
    assert "only trains, but has no subject for validation" in done.stderr
    [result] = fedpipeline.segment(case, tmp_path / "mask.nii", model=tmp_path / "run")
    assert list(result.volumes) == ["wm"]
    assert set(voxels_of(result.mask).ravel()) <= {0, 3}


def test_the_demo_is_marked_as_simulated(small_demo, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    (tmp_path / "runs/demo/earlier.txt").touch()
    done = cli("run-federation", "--rounds", 1)
    assert done.returncode == 0
    assert "(simulated data)" in done.stdout
    for name in ("report.html", "bundles/refiner/docs/README.md", "bundles/refiner/configs/metadata.json"):
        assert "simulated" in (tmp_path / "runs/demo-2" / name).read_text()
    assert json.loads((tmp_path / "runs/demo-2/metrics.json").read_text())["simulated"]
