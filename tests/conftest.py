import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import fedpipeline
from fedpipeline.cli.commands import main
from fedpipeline.runs import demo
from fedpipeline.simulation.hospitals import HOSPITALS, simulate_hospital
from tests.phantoms import make_site, make_stroke_site, make_structure_site

if (WORKER := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    # A core for each worker. Threads that share cores spend their time waiting for each other.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(WORKER.removeprefix("gw")) % len(cores)]])

ROOT = Path(__file__).parent.parent
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("the real MRI in ../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Call `make` on a new folder, or take what another worker's call returned."""
    root = tmp_path_factory.getbasetemp().parent if WORKER else tmp_path_factory.getbasetemp()

    def call(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (stored := root / f"{name}.pickle").exists():
                stored.write_bytes(pickle.dumps(make(root / name)))
        return pickle.loads(stored.read_bytes())

    return call


def two_sites(make, settings, second):
    def write(folder):
        make(folder / "north", [1, 2, 3])
        make(folder / "south", [4, 5])
        (folder / "federation.yaml").write_text(f"{settings}sites:\n  north: north\n  {second}: south\n")
        return folder / "federation.yaml"

    return write


@pytest.fixture(scope="session")
def brain(once):
    """A simulated scan of full size, beside its label."""
    return once("west", lambda folder: simulate_hospital("west", folder)) / "west-01/west-01_T1w.nii.gz"


@pytest.fixture
def small_demo(monkeypatch):
    """The demo's hospitals with fewer and coarser scans, and rounds of a few steps."""
    for name, hospital in HOSPITALS.items():
        monkeypatch.setitem(HOSPITALS, name, replace(hospital, subjects=2, spacing=(1.2, 1.6, 1.2)))
    monkeypatch.delitem(HOSPITALS, "south")
    monkeypatch.setattr(demo, "DEFAULTS", demo.DEFAULTS | {"steps": 2, "first_epochs": 1})


@pytest.fixture(scope="session")
def federation_file(once):
    return once("sites", two_sites(make_site, "rounds: 4\nsteps: 10\nvalidate_every: 2\n", '"<b>[red]x"'))


@pytest.fixture(scope="session")
def run(federation_file, once):
    return once("run", lambda folder: fedpipeline.run_federation(federation_file, compare=True, out=folder))


@pytest.fixture(scope="session")
def stroke_file(once):
    return once("stroke", two_sites(make_stroke_site, "task: stroke\nrounds: 4\nsteps: 10\n", "south"))


@pytest.fixture(scope="session")
def stroke_run(stroke_file, once):
    return once("stroke-run", lambda folder: fedpipeline.run_federation(stroke_file, out=folder))


CUSTOM_FILE = """task: custom
channels: [t1]
classes: [left_hippocampus, right_hippocampus, brainstem]
rounds: 10
batch_size: 8
planes: [coronal]
sites:
  north:
    path: north
    labels: {brainstem: 3, background: other}
  south:
    path: south
    labels: {left_hippocampus: 17, right_hippocampus: 53}
  west:
    path: west
    labels: {left_hippocampus + right_hippocampus: 1, brainstem: 2}
"""


@pytest.fixture(scope="session")
def custom_file(once):
    """No site has drawn every class, and each scanner has a scale of its own."""

    def write(folder):
        make_structure_site(folder / "north", [1, 2, 3])
        make_structure_site(folder / "south", [4, 5, 6], (17, 53, 0), scale=40)
        make_structure_site(folder / "west", [7, 8], (1, 1, 2), scale=7)
        (folder / "federation.yaml").write_text(CUSTOM_FILE)
        return folder / "federation.yaml"

    return once("custom", write)


@pytest.fixture(scope="session")
def custom_run(custom_file, once):
    return once("custom-run", lambda folder: fedpipeline.run_federation(custom_file, out=folder))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process, which spares each test the import of MONAI."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedpipeline", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(arguments, stop.value.code, *capsys.readouterr())

    return call
