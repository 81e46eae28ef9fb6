import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import fedpipeline
from fedpipeline.cli.commands import main
from fedpipeline.imaging.simulation import simulate_hospital
from tests.phantoms import make_site, make_stroke_site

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
def brain(tmp_path_factory):
    """A simulated scan of full size, beside its label."""
    return simulate_hospital("west", tmp_path_factory.mktemp("west")) / "west-01/west-01_T1w.nii.gz"


@pytest.fixture(scope="session")
def federation_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    make_site(folder / "north", [1, 2, 3])
    make_site(folder / "south", [4, 5])
    file = folder / "federation.yaml"
    file.write_text('rounds: 4\nsteps: 10\nvalidate_every: 2\nsites:\n  north: north\n  "<b>[red]x": south\n')
    return file


@pytest.fixture(scope="session")
def run(federation_file, tmp_path_factory):
    return fedpipeline.run_federation(federation_file, compare=True, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def stroke_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stroke")
    make_stroke_site(folder / "north", [1, 2, 3])
    make_stroke_site(folder / "south", [4, 5])
    file = folder / "federation.yaml"
    file.write_text("task: stroke\nrounds: 4\nsteps: 10\nsites:\n  north: north\n  south: south\n")
    return file


@pytest.fixture(scope="session")
def stroke_run(stroke_file, tmp_path_factory):
    return fedpipeline.run_federation(stroke_file, out=tmp_path_factory.mktemp("stroke-run"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process, which spares each test the import of MONAI."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedpipeline", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(arguments, stop.value.code, *capsys.readouterr())

    return call
