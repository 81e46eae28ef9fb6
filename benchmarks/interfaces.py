"""Each feature as users reach it: by command, from Python, through `monai.bundle run` and in MONAI Label."""

import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks.parties import free_port
from benchmarks.process import Cost, measure

COMMAND = Path(sys.executable).with_name("fedpipeline")
WAYS = ("command", "Python", "bundle")


def in_python(function: str, *arguments: object, **options: object) -> list[object]:
    words = [repr(str(each)) for each in arguments] + [f"{key}={str(value)!r}" for key, value in options.items()]
    return [sys.executable, "-c", f"import fedpipeline; fedpipeline.{function}({', '.join(words)})"]


def in_bundle(bundle: Path, config: str, *options: object) -> list[object]:
    return [sys.executable, "-m", "monai.bundle", "run", "--config_file", bundle / f"configs/{config}.json", *options]


def segment(way: str, scans: Path, bundle: Path, *, masks: int = 1) -> Cost:
    """A barely trained model's mask fails its quality check, so the masks are counted and the status is not.

    A model of structures writes two for each scan.
    """
    with TemporaryDirectory() as out:
        command = {
            "command": [COMMAND, "segment", scans, "--model", bundle, "--out", out],
            "Python": in_python("segment", scans, out, model=bundle),
            "bundle": in_bundle(bundle, "inference", "--dataset_dir", scans, "--output_dir", out),
        }[way]
        cost = measure(*command, statuses=(0, 1))
        if (written := len(list(Path(out).glob("*_dseg.nii.gz")))) not in (masks, 2 * masks):
            raise RuntimeError(f"{command} wrote {written} masks of {masks}.")
    return cost


def train(way: str, file: Path, site: Path, bundle: Path) -> Cost:
    """A federation file's run or, for the bundle, the stored schedule of the one that such a run wrote."""
    with TemporaryDirectory() as out:
        return measure(
            *{
                "command": [COMMAND, "run-federation", file, "--out", out],
                "Python": in_python("run_federation", file, out=out),
                "bundle": in_bundle(bundle, "train", "--dataset_dir", site, "--output_dir", out),
            }[way]
        )


@dataclass(frozen=True)
class Label:
    """A running `fedpipeline label`. A request's peak is the server's so far, and its CPU time is not known."""

    port: int
    process: int
    model: str

    def infer(self, case: str) -> Cost:
        return self._post(f"infer/{self.model}?image={case}&output=image", None)

    def train(self) -> Cost:
        return self._post(f"train/{self.model}?run_sync=true", {"max_epochs": 1})

    def _post(self, path: str, content: object) -> Cost:
        body, headers = (json.dumps(content).encode(), {"Content-Type": "application/json"}) if content else (b"", {})
        started = time.perf_counter()
        build_opener(ProxyHandler({})).open(Request(f"http://127.0.0.1:{self.port}/{path}", body, headers)).read()
        seconds, status = time.perf_counter() - started, Path(f"/proc/{self.process}/status").read_text()
        return Cost(seconds, 0, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024)


@contextmanager
def labelling(cases: dict[str, Path], bundle: Path) -> Iterator[Label]:
    with TemporaryDirectory() as scratch:
        for name, case in cases.items():
            shutil.copytree(case, Path(scratch, "site", name))
        port, log = free_port(), Path(scratch, "log")
        command = [COMMAND, "label", f"{scratch}/site", "--model", bundle, "--port", str(port)]
        with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as server:
            try:
                while "Uvicorn running" not in log.read_text():
                    if server.poll() is not None:
                        raise RuntimeError(log.read_text())
                    time.sleep(0.2)
                yield Label(port, server.pid, bundle.name)
            finally:
                server.kill()
