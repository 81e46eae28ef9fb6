import json
import shutil
import subprocess
import sys
from pathlib import Path

import monai.bundle
import pytest
import torch
from monai.fl.client import MonaiAlgo
from monai.fl.utils.exchange_object import ExchangeObject

import fedpipeline
from fedpipeline.errors import InputError
from fedpipeline.machine import shipped_bundle
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.training.bundle import Bundle
from tests.phantoms import STRUCTURES, dice, make_site, make_stroke_site, make_structure_site, voxels_of

pytestmark = pytest.mark.filterwarnings("ignore:(parsing config_file|executing the bundle config)")
each_bundle = pytest.mark.parametrize("name", ["threshnet", "refiner"])

all_three = pytest.mark.parametrize("name", ["threshnet", "refiner", "sumnet_fantom"])


def weights_of(root):
    return torch.load(root / "models/model.pt")


def carries(refiner, threshnet):
    carried = weights_of(refiner)
    return all(torch.equal(carried[f"threshnet.{key}"], value) for key, value in weights_of(threshnet).items())


@each_bundle
def test_the_training_command_runs_on_demo_data_and_leaves_the_bundle_alone(name, tmp_path):
    shutil.copytree(shipped_bundle(name).parent, tmp_path / "bundles")
    command = f"-m monai.bundle run training --config_file bundles/{name}/configs/train.json --epochs 1 --steps 5"
    done = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"simulated": true' in done.stdout
    stored, shipped = (root / name / "models/model.pt" for root in (tmp_path / "bundles", shipped_bundle(name).parent))
    assert stored.read_bytes() == shipped.read_bytes()
    trained = tmp_path / "runs" / name / "bundles"
    assert "simulated" in (trained / name / "docs/README.md").read_text()
    assert carries(trained / "refiner", trained / name if name == "threshnet" else shipped_bundle("threshnet"))


@each_bundle
def test_inference_gives_segments_mask_and_evaluate_its_dice(name, brain, tmp_path, capsys):
    configs = shipped_bundle(name) / "configs"
    monai.bundle.run("inference", config_file=str(configs / "inference.json"), dataset_dir=brain, output_dir=tmp_path)
    fedpipeline.segment(brain.parent.parent, tmp_path / "fast", model=shipped_bundle(name))
    through_bundle, fast = (voxels_of(folder / "west-01_dseg.nii.gz") for folder in (tmp_path, tmp_path / "fast"))
    assert min(dice(through_bundle == value, fast == value) for value in (2, 3)) >= 0.99  # one is in 8 bits

    monai.bundle.run("evaluate", config_file=str(configs / "evaluate.json"), dataset_dir=brain.parent.parent)
    printed = capsys.readouterr().out
    reported = json.loads(printed[printed.rindex("{") :])["dice_wm"]
    cases = fedpipeline.evaluate(tmp_path / "fast", brain.parent.parent).cases.values()
    assert min(abs(reported - case["white matter"]["dice"]) for case in cases) < 0.005


def test_an_overlay_trains_three_tissues_from_random_weights(tmp_path):
    files = [str(shipped_bundle("refiner") / f"configs/{name}.json") for name in ("train", "tissue")]
    site = make_site(tmp_path / "site", [1, 2])
    monai.bundle.run("training", config_file=files, dataset_dir=site, output_dir=tmp_path, epochs=1, steps=2, patch=32)
    assert list(fedpipeline.segment(site / "01", model=tmp_path)[0].volumes) == ["csf", "gm", "wm", "whole_brain"]


def test_a_moved_bundle_uses_its_own_weights(run, federation_file, tmp_path):
    moved, scan = shutil.copytree(run.path / "bundles/refiner", tmp_path / "moved"), federation_file.parent / "north/01"
    with pytest.raises(RuntimeError):  # a phantom is too small to pass the quality check
        monai.bundle.run(config_file=str(moved / "configs/inference.json"), dataset_dir=scan, output_dir=tmp_path)
    fedpipeline.segment(scan, tmp_path / "fast.nii", model=run.path)
    assert (voxels_of(tmp_path / "01_dseg.nii.gz") != voxels_of(tmp_path / "fast.nii")).sum() < 5


def test_the_stroke_bundle_trains_on_demo_data_and_then_infers_and_evaluates(small_demo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shipped, trained = shipped_bundle("sumnet_fantom"), tmp_path / "runs/sumnet_fantom/bundles/sumnet_fantom"
    with pytest.raises(RuntimeError) as refusal:
        monai.bundle.run("inference", config_file=str(shipped / "configs/inference.json"))
    assert isinstance(refusal.value.__cause__, InputError)
    monai.bundle.run("training", config_file=str(shipped / "configs/train.json"), epochs=2, steps=25)
    capsys.readouterr()
    monai.bundle.run("evaluate", config_file=str(trained / "configs/evaluate.json"))
    assert '"rule_dice": 0.' in capsys.readouterr().out
    monai.bundle.run("inference", config_file=str(trained / "configs/inference.json"))
    assert len(list(tmp_path.glob("runs/sumnet_fantom-masks/*_dseg.nii.gz"))) == 4


def test_the_unet_bundle_plans_trains_infers_and_evaluates_on_its_own(tmp_path, capsys):
    site, trained = make_structure_site(tmp_path / "site", [1, 2, 3]), tmp_path / "run/bundles/unet"
    options = {"classes": STRUCTURES, "epochs": 8, "batch_size": 8, "output_dir": tmp_path / "run"}
    monai.bundle.run(
        "training", config_file=str(shipped_bundle("unet") / "configs/train.json"), dataset_dir=site, **options
    )
    stored = Bundle(trained).config("train")
    assert (stored["voxel_size"], stored["epochs"], len(stored["planes"])) == ([1, 1, 1], 8, 3)
    capsys.readouterr()
    monai.bundle.run("evaluate", config_file=str(trained / "configs/evaluate.json"), dataset_dir=site)
    printed = capsys.readouterr().out
    assert json.loads(printed[printed.rindex("{") :])["dice_left_hippocampus"] > 0.8
    monai.bundle.run(config_file=str(trained / "configs/inference.json"), dataset_dir=site, output_dir=tmp_path)
    [fast] = fedpipeline.segment(site / "01", tmp_path / "fast.nii", model=trained)
    assert (voxels_of(tmp_path / "01_dseg.nii.gz") != voxels_of(fast.mask)).sum() < 5


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("threshnet", False),
        ("refiner", False),
        ("threshnet", True),
        ("refiner", True),
        ("sumnet_fantom", True),
        ("unet", True),
    ],
)
def test_monais_own_checks_pass(name, stored, run, stroke_run, custom_run, tmp_path):
    root = (
        {"sumnet_fantom": stroke_run, "unet": custom_run}.get(name, run).path / "bundles" / name
        if stored
        else shipped_bundle(name)
    )
    files = {"meta_file": str(root / "configs/metadata.json"), "config_file": str(root / "configs/inference.json")}
    monai.bundle.verify_metadata(files["meta_file"], Path(__file__).with_name("metadata_schema.json"))
    monai.bundle.verify_net_in_out("network_def", **files)
    monai.bundle.ckpt_export("network_def", str(tmp_path / "model.ts"), str(root / "models/model.pt"), **files)
    network = Bundle(root).network().eval()
    network.load_state_dict(weights_of(root))
    slabs = torch.rand(2, Slicing.of(Bundle(root).config("inference")).channels, 64, 96)
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts")(slabs), network(slabs))


@all_three
def test_an_unmodified_monai_algo_trains_and_evaluates(name, tmp_path):
    data = {"dataset_dir": str((make_stroke_site if name == "sumnet_fantom" else make_site)(tmp_path, [1, 2]))}
    score = "whole_dice" if name == "sumnet_fantom" else "dice_wm"
    steps = 60 if name == "threshnet" else 15
    algo = MonaiAlgo(str(shipped_bundle(name)), train_kwargs=data | {"steps": steps}, eval_kwargs=dict(data))
    algo.initialize()
    weights = Bundle(shipped_bundle(name)).network().state_dict()
    before = algo.evaluate(ExchangeObject(weights=weights)).metrics[score]
    for _ in range(3):
        algo.train(ExchangeObject(weights=weights))
        weights = {key: weights[key] + change for key, change in algo.get_weights().weights.items()}
    assert algo.evaluate(ExchangeObject(weights=weights)).metrics[score] > max(before, 0.5)
    algo.finalize()


@pytest.mark.parametrize(("preset", "task"), [("compact", "structures"), ("compact", "tissue"), ("paper", "tissue")])
def test_the_configs_agree_on_the_model(preset, task):
    names = ["threshnet", "refiner", "sumnet_fantom", *(["unet"] if preset == "compact" else [])]
    configs = [[Bundle.shipped(name, preset, task).config(c) for c in ("train", "inference")] for name in names]
    for train, inference in configs:
        differing = {key for key in train.keys() & inference.keys() if train[key] != inference[key]}
        assert differing <= {"output_dir", "network", "initialize", "run"}
    threshnet, refiner, *_ = configs
    assert all(config["threshnet_sizes"] == threshnet[0]["sizes"] for config in refiner)


def test_the_shipped_weights_belong_together_and_are_small():
    assert carries(shipped_bundle("refiner"), shipped_bundle("threshnet"))
    assert sum(path.stat().st_size for path in shipped_bundle("refiner").parent.glob("*/models/*")) < 7e6
