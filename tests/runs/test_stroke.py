import csv
import json
import shutil

import numpy as np
import pytest
import torch

import fedpipeline
from fedpipeline.datasets.cohort import find_cohort
from fedpipeline.errors import InputError
from fedpipeline.federation.progress import Progress
from fedpipeline.networks.discriminators import Discriminators
from fedpipeline.runs.defaults import checked
from fedpipeline.runs.recipe import Recipe
from fedpipeline.training.bundle import Bundle
from tests.phantoms import STROKE_AFFINE, make_stroke_site, save, stroke_phantom, voxels_of


def variant(stroke_file, folder, settings, **arguments):
    file = stroke_file.with_name(f"{folder.parent.name}-{folder.name}.yaml")
    file.write_text(
        f"task: stroke\nvalidate_every: 0\n{settings}\n"
        + "sites: {north: north, south: south}" * ("sites" not in settings)
    )
    return fedpipeline.run_federation(file, out=folder, **arguments)


def weights(run):
    return torch.load(run.path / "bundles/sumnet_fantom/models/model.pt")


def site_state(run, number, round_):
    return torch.load(run.path / f"checkpoints/federated/site-{number}/{round_}.pt")["trainers"]["sumnet_fantom"]


def size(tensors):
    return sum(value.nbytes for value in tensors.values())


def test_segment_reports_core_penumbra_and_their_mismatch(stroke_run, tmp_path, cli):
    case = make_stroke_site(tmp_path / "new", [9]) / "09"
    done = cli("segment", *case.glob("*.nii.gz"), "--model", stroke_run.path, "--out", tmp_path)
    assert done.returncode == 0
    assert "mismatch ratio" in done.stdout
    [row] = csv.DictReader((tmp_path / "volumes.csv").read_text().splitlines())
    penumbra, core = np.bincount(voxels_of(tmp_path / "09_dseg.nii.gz").ravel())[1:] * 0.02
    measured = [float(row[key]) for key in ("penumbra_ml", "core_ml", "mismatch_ratio")]
    assert measured == pytest.approx([penumbra, core, (penumbra + core) / core], abs=0.01)
    scores = fedpipeline.evaluate(tmp_path / "09_dseg.nii.gz", case).mean
    assert min(scores["penumbra"]["dice"], scores["core"]["dice"]) > 0.8


def test_validation_reports_the_rule_beside_the_model(stroke_run):
    assert stroke_run.metrics["sites"]["north"]["federated"]["sumnet_fantom"]["rule_dice"] == 1
    assert "rule tmax &gt; 6" in (stroke_run.path / "report.html").read_text()


def test_without_a_model_segment_says_how_to_train_one(stroke_file, tmp_path, cli):
    case = stroke_file.parent / "north/01"
    for arguments in ([case, "--task", "stroke"], [case], [case / "01_dwi.nii.gz"]):
        done = cli("segment", *arguments, "--out", tmp_path)
        assert done.returncode
        assert ("run-federation --task stroke" if "--task" in arguments else "--model of your own") in done.stderr
    assert not list(tmp_path.glob("*.nii.gz"))


@pytest.mark.parametrize("placement", ["none", "shared", "local"])
def test_the_bytes_sent_are_the_papers(stroke_file, tmp_path, placement):
    run = variant(stroke_file, tmp_path, f"rounds: 2\nsteps: 1\ndiscriminators: {placement}")
    one_judge = size(Discriminators(sequences=3, classes=1, width=8).state_dict())
    site = run.metrics["rounds"][1]["sites"]["north"]
    assert site["bytes_up"] + site["bytes_down"] == 2 * (size(weights(run)) + 3 * one_judge * (placement == "shared"))
    server = torch.load(tmp_path / "checkpoints/federated.pt")["state"]["models"]
    assert ("discriminators" in server) == (placement == "shared")
    if placement != "none":
        north, south = (site_state(run, n, 1)["discriminators"]["judges.2.0.weight"] for n in (0, 1))
        assert torch.allclose(north, south, atol=0.002) == (placement == "shared")


def test_local_discriminators_outlast_rounds_and_a_growing_model(stroke_file, tmp_path):
    run = variant(stroke_file, tmp_path, "rounds: 2\nsteps: 2\nfirst_epochs: 3\nmatching: growing\nbatch_norm: true")
    assert site_state(run, 0, 1)["judges"]["state"][0]["step"] == 3 * 2 + 2
    before, after = (
        b.config("inference")["sizes"]["widths"]
        for b in (Bundle.shipped("sumnet_fantom", "compact"), Bundle(tmp_path / "bundles/sumnet_fantom"))
    )
    assert sum(after) > sum(before)
    [result] = fedpipeline.segment(stroke_file.parent / "north/01", tmp_path / "mask.nii", model=tmp_path)
    assert sum(result.volumes.values()) > 0


def test_the_segmenters_gradient_is_that_of_its_loss_less_the_discriminators(stroke_file, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # float32, also on a CPU that has bfloat16
    bundle = Bundle.shipped("sumnet_fantom", "compact").having(adversarial_weight=50.0)
    workflow = bundle.having(cohort=find_cohort(stroke_file.parent / "north", bundle.task)).workflow()
    workflow.initialize()
    trainer, batch = workflow.trainer, next(iter(workflow.trainer.data_loader))
    trainer.generator.manual_seed(0)
    trainer.loss(batch).backward()
    logits = trainer.network.logits(batch["image"])
    truth = torch.nn.functional.one_hot(batch["label"].long(), 3).permute(0, 3, 1, 2).float()
    swapped = torch.rand(3, len(logits), generator=torch.manual_seed(0)) < 0.5
    judged = trainer.discriminators(
        batch["image"][:, trainer.data_loader.slicing.centre], truth[:, 1:], logits.softmax(1)[:, 1:], swapped
    )
    for parameter, loss in (
        (trainer.network.head.weight, trainer.loss_function(logits, truth) - 50 * judged),
        (trainer.discriminators.judges[0][0].weight, judged),
    ):
        torch.testing.assert_close(parameter.grad, torch.autograd.grad(loss, parameter, retain_graph=True)[0])


def test_an_interrupted_run_resumes_to_the_same_weights(stroke_run, stroke_file, tmp_path):
    class CtrlC(Progress):
        def round(self, done, loss):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedpipeline.run_federation(stroke_file, out=tmp_path, progress=CtrlC())
    resumed = fedpipeline.run_federation(stroke_file, out=tmp_path)
    torch.testing.assert_close(weights(resumed), weights(stroke_run), rtol=0, atol=0)


def test_fedprox_keeps_sites_nearer_the_global_model(stroke_file, tmp_path):
    start = Recipe(checked({"task": "stroke", "sites": {"a": {"path": "."}}}, "")).first_state().models["sumnet_fantom"]
    free, held = (
        weights(variant(stroke_file, tmp_path / name, f"rounds: 1\nsteps: 4\n{settings}"))["encoder.0.0.0.weight"]
        for name, settings in (("free", "strategy: fedavg"), ("held", "strategy: fedprox\nproximal: 100"))
    )
    assert (held - start["encoder.0.0.0.weight"]).norm() < 0.7 * (free - start["encoder.0.0.0.weight"]).norm()


@pytest.mark.parametrize("matching", ["fixed", "growing"])
def test_fedma_settles_one_layer_a_round(stroke_file, tmp_path, matching):
    states = []

    class Watch(Progress):
        def round(self, done, loss):
            states.append(torch.load(tmp_path / "checkpoints/federated.pt")["state"]["models"]["sumnet_fantom"])

    settings = f"strategy: fedma\nmatching: {matching}\nrounds: 18\nsteps: 1\ndiscriminators: none"
    run = variant(stroke_file, tmp_path, settings, progress=Watch())
    for key, settled in (("encoder.0.0.0.weight", 0), ("encoder.2.1.0.weight", 3), ("decoder.0.merge.1.0.weight", 9)):
        same = [torch.equal(state[key], states[16][key]) for state in states]
        assert same == [False] * settled + [True] * (17 - settled) + [False]
    assert run.metrics["finished"]


def test_matching_joins_models_that_were_trained_apart(stroke_run, stroke_file, tmp_path):
    from tests.federation.test_matching import permuted

    twin = shutil.copytree(stroke_run.path, tmp_path / "twin")
    network = Bundle(twin / "bundles/sumnet_fantom").network()
    network.load_state_dict(weights(stroke_run))
    torch.save(permuted(network), twin / "bundles/sumnet_fantom/models/model.pt")
    sites = {
        "north": {"path": "north", "start_from": str(stroke_run.path)},
        "south": {"path": "south", "start_from": str(twin)},
    }
    settings = f"rounds: 1\nsteps: 1\nfirst_epochs: 1\nsites: {json.dumps(sites)}"
    matched, plain = (
        weights(variant(stroke_file, tmp_path / name, f"{settings}\nstrategy: {name}"))
        for name in ("matched", "fedavg")
    )
    for key, trained in weights(stroke_run).items():
        if trained.ndim == 4:
            assert (matched[key] - trained).norm() < 0.05 * trained.norm() < (plain[key] - trained).norm()
    with pytest.raises(InputError, match=r"reads \['dwi', 'tmax', 'ttp'\].*has \['tmax', 'dwi', 'ttp'\]"):
        variant(stroke_file, tmp_path / "other", f"{settings}\nchannels: [tmax, dwi, ttp]")


def far_away(case):
    moved = STROKE_AFFINE.copy()
    moved[0, 3] = 200
    save(case / "01_ttp.nii.gz", stroke_phantom(1)[0]["ttp"], moved)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda case: (case / "01_tmax.nii.gz").unlink(), "01 has no tmax"),
        (lambda case: (case / "01_dwi.nii.gz").unlink(), "01 has no dwi"),
        (far_away, "01_ttp.nii.gz does not overlap"),
        (
            lambda case: save(case / "01_seg.nii.gz", stroke_phantom(1)[1] * 2, STROKE_AFFINE),
            "unknown label values [4]",
        ),
    ],
)
def test_a_bad_case_is_named_before_training(tmp_path, cli, damage, message):
    damage(make_stroke_site(tmp_path / "site", [1, 2]) / "01")
    done = cli("run-federation", "--task", "stroke", "--site", f"a={tmp_path / 'site'}", "--out", tmp_path / "run")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr
    assert not (tmp_path / "run").exists()


def test_the_demo_runs_on_simulated_perfusion_maps(tmp_path, cli):
    done = cli("run-federation", "--task", "stroke", "--rounds", 1, "--out", tmp_path)
    assert done.returncode == 0
    assert all(text in done.stdout for text in ("(simulated data)", "penumbra", "rule tmax > 6"))
    assert all(
        0.5 < site["federated"]["sumnet_fantom"]["rule_dice"] < 1
        for site in json.loads((tmp_path / "metrics.json").read_text())["sites"].values()
    )
