"""The real MONAI Label server, over HTTP, as 3D Slicer drives it."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import nibabel as nib
import numpy as np
import pytest
import requests
import torch
from scipy.spatial.transform import Rotation

import fedpipeline
from benchmarks.parties import free_port
from fedpipeline.datasets.cohort import find_cohort, load_record
from fedpipeline.io.volume import read_volume
from fedpipeline.labelling import environment
from fedpipeline.machine import shipped_bundle
from fedpipeline.runs.federation_spec import FederationSpec
from fedpipeline.runs.recipe import Recipe
from fedpipeline.tasks import SHIPPED_TASK, TISSUE
from tests.phantoms import STRUCTURE_AFFINE, dice, make_site, make_stroke_site, save, structure_phantom, voxels_of


@pytest.fixture(scope="module", autouse=True)
def label_environment(once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(environment.VARIABLE, os.environ.get(environment.VARIABLE, f"{sys.prefix}-label"))
        set_up = [sys.executable, "-m", "fedpipeline", "label", "--setup"]
        once("label", lambda _: environment.is_ready() or subprocess.run(set_up, check=True))
        yield


class Client:
    def __init__(self, port, folder):
        self.url, self.folder = f"http://127.0.0.1:{port}", folder

    def call(self, method, path, **options):
        response = requests.request(method, self.url + path, timeout=300, **options)
        assert response.ok, (self.folder / "server.log").read_text()[-4000:]
        return response

    def infer(self, model, image):
        options = {"params": {"image": image, "output": "image"}, "data": {"params": '{"result_extension": ".nrrd"}'}}
        (path := self.folder / "inferred.nrrd").write_bytes(self.call("post", f"/infer/{model}", **options).content)
        return read_volume(path)

    def submit(self, image, voxels, affine, names):
        info = {"label_info": [{"name": name, "idx": number} for number, name in enumerate(names, 1)]}
        content = save(self.folder / "label.nii.gz", voxels, affine).read_bytes()
        files = {"label": ("label.nii.gz", content)}
        self.call("put", "/datastore/label", params={"image": image}, data={"params": json.dumps(info)}, files=files)

    def train(self, model):
        self.call("post", f"/train/{model}", params={"run_sync": True}, json={"max_epochs": 1})


@contextmanager
def serving(site, folder, *options):
    client = Client(port := free_port(), folder)
    command = [sys.executable, "-m", "fedpipeline", "label", site, "--port", str(port), *options]
    with (folder / "server.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while "Uvicorn running" not in (output := (folder / "server.log").read_text()):
                assert server.poll() is None, output[-3000:]
                time.sleep(0.2)
            yield client
        finally:
            server.kill()


def test_monai_label_imports_where_torch_cannot_load_cuda_libraries():
    """A CPU-only torch fails in this way when torchvision hands it its operators."""
    script = """import torch
def refuse(path):
    raise OSError("libtorch_cuda.so: cannot open shared object file")
torch.ops.load_library = refuse
import monailabel.tasks.infer.bundle, monailabel.tasks.train.bundle, torchvision
assert not torchvision.extension._has_ops()"""
    subprocess.run([environment.python(), "-c", script], check=True)


def test_infer_correct_train_and_infer_again(brain, tmp_path):
    turned = nib.load(brain).as_reoriented([[2, -1], [0, 1], [1, -1]])
    affine = nib.affines.from_matvec(Rotation.from_euler("xy", [15, 8], degrees=True).as_matrix()) @ turned.affine
    scan = save((site := tmp_path / "site") / "anna/t1.nii.gz", np.asarray(turned.dataobj), affine)
    make_site(site, [1, 2])
    [outcome] = fedpipeline.segment(scan)
    expected = np.asarray(outcome.image.dataobj)
    tissues = np.uint8(SHIPPED_TASK.tissue_channels)
    with serving(site, tmp_path) as client:
        info = client.call("get", "/info/", headers={"Origin": "https://example.org"})
        assert "access-control-allow-origin" not in info.headers
        structures, labels = (info.json()["models"][name]["labels"] for name in ("refiner", "threshnet"))
        assert labels == {"csf": 1, "grey matter": 2, "white matter": 3}
        before = client.infer("refiner", "anna")
        np.testing.assert_allclose(before.affine, affine, atol=1e-3)
        assert min(dice(tissues[before.voxels] == value, expected == value) for value in (2, 3)) >= 0.99
        hippocampus = before.voxels == structures["left hippocampus"]
        assert dice(hippocampus, np.asarray(outcome.structures.dataobj) == 17) > 0.97
        assert dice(client.infer("threshnet", "anna").voxels == 3, expected == 3) > 0.7

        # The thalamus is made white matter, and the mask is saved in another order of segments.
        thalamus = [structures[f"{side} thalamus"] for side in ("left", "right")]
        corrected = np.where(np.isin(before.voxels, thalamus), 3, expected).astype(np.uint8)
        client.submit("anna", np.uint8([0, 3, 2, 1])[corrected], affine, ["white matter", "grey matter", "csf"])
        record = next(each for each in find_cohort(site, TISSUE, validate=[]).train if each["name"] == "anna")
        np.testing.assert_array_equal(load_record(record, TISSUE).truth, corrected)

        for model in ("threshnet", "refiner"):
            client.train(model)
        after = client.infer("refiner", "anna").voxels
        assert dice(tissues[after] == 3, corrected == 3) > 0.9
        assert np.isin(after, thalamus).sum() < 0.7 * np.isin(before.voxels, thalamus).sum()
        assert dice(after == structures["left hippocampus"], hippocampus) > 0.7
        [run] = site.glob(".monailabel/run-*")
        subjects = len({"anna", *(each["name"] for each in find_cohort(site, TISSUE).train)})
        assert f"on {subjects} subjects" in (run / "bundles/refiner/docs/README.md").read_text()
        assert dice(np.asarray(fedpipeline.segment(scan, model=run)[0].image.dataobj) == 3, tissues[after] == 3) > 0.99

        upload = {"file": ("new.nii.gz", scan.read_bytes())}
        client.call("put", "/datastore/image", params={"image": "new"}, data={"params": "{}"}, files=upload)
        client.call("delete", "/datastore/image", params={"id": "01"})
        shutil.copyfile(shipped_bundle("threshnet") / "models/model.pt", run / "bundles/refiner/models/model.pt")
        assert requests.post(f"{client.url}/infer/refiner?image=anna", timeout=60).status_code == 500
        assert requests.put(f"{client.url}/datastore/image?image=02", files=upload, timeout=60).status_code == 409
    assert (site / "uploads/new/t1.nii.gz").read_bytes() == scan.read_bytes()
    assert (site / "01/01_T1w.nii.gz").exists()


def test_stroke_reads_its_other_sequences_and_trains(stroke_run, tmp_path):
    site = make_stroke_site(tmp_path / "site", [7])
    (label := site / "07/07_seg.nii.gz").rename(truth := tmp_path / label.name)
    expected = np.asarray(fedpipeline.segment(site, model=stroke_run.path)[0].image.dataobj)
    with serving(site, tmp_path, "--model", stroke_run.path) as client:
        assert list(client.call("get", "/datastore/?output=all").json()["objects"]) == ["07"]
        assert (client.infer("sumnet_fantom", "07").voxels != expected).sum() < 5 < expected.sum()
        swapped = np.array([0, 2, 1], np.uint8)[voxels_of(truth)]
        client.submit("07", swapped, nib.load(truth).affine, ["core", "penumbra"])
        client.train("sumnet_fantom")
        assert dice(client.infer("sumnet_fantom", "07").voxels == 2, voxels_of(truth) == 2) > 0.8
    assert fedpipeline.evaluate(truth, site, classes=["penumbra", "core"]).mean["core"]["dice"] == 1
    [run] = site.glob(".monailabel/run-*")
    spec = FederationSpec.read(None, {"site": site}, {"start_from": run})
    assert list(Recipe(spec.settings).first_state().models) == ["sumnet_fantom"]


def test_a_custom_model_is_served_with_its_sites_own_labels(custom_file, custom_run, tmp_path):
    site, run = shutil.copytree(custom_file.parent / "south", tmp_path / "site"), tmp_path / "run"
    settings = shutil.copytree(custom_run.path, run) / "federation.yaml"
    settings.write_text(settings.read_text().replace(str(custom_file.parent / "south"), str(site)))
    image, truth = structure_phantom(9)
    save(site / "09/09_T1w.nii.gz", image, STRUCTURE_AFFINE)
    with serving(site, tmp_path, "--model", run) as client:
        labels = client.call("get", "/info/").json()["models"]["unet"]["labels"]
        assert labels == {"left hippocampus": 1, "right hippocampus": 2, "brainstem": 3}
        client.submit("09", np.uint8([0, 3, 2, 1])[truth], STRUCTURE_AFFINE, list(labels)[::-1])
        client.train("unet")
        mask = client.infer("unet", "09").voxels
    assert min(dice(mask == value, truth == value) for value in (1, 2, 3)) > 0.8
    assert np.unique(voxels_of(site / ".monailabel/studies/labels/original/04.nii.gz")).tolist() == [0, 1, 2]
    [served] = site.glob(".monailabel/run-*/bundles/unet/docs/README.md")
    subjects = {"09", *(each["name"] for each in find_cohort(site, TISSUE).train)}
    assert f"on {len(subjects)} subjects" in served.read_text()


def test_a_checkpoint_that_does_not_fit_is_refused_at_the_start(stroke_run, tmp_path):
    run = shutil.copytree(stroke_run.path, tmp_path / "run")
    torch.save({"other": torch.ones(1)}, run / "bundles/sumnet_fantom/models/model.pt")
    command = [sys.executable, "-m", "fedpipeline", "label", tmp_path, "--model", run, "--port", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "does not fit this SUMNet" in done.stderr
