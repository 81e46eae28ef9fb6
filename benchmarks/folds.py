"""Training on a fold that `data_prep/stroke.py` made, and scoring on its test subjects."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import fedpipeline
from benchmarks.process import measure


@dataclass(frozen=True)
class Fold:
    folder: Path
    number: int

    @property
    def settings(self) -> dict[str, Any]:
        content: dict[str, Any] = yaml.safe_load((self.folder / f"fold-{self.number}.yaml").read_bytes())
        return content

    @property
    def test_cases(self) -> list[Path]:
        return [
            case
            for site in self.settings["sites"].values()
            for case in sorted((self.folder / site["path"]).iterdir())
            if case.name not in site["train"] + site["validate"]
        ]

    def train(self, name: str, changes: Mapping[str, Any]) -> Path:
        """Run, resume or reuse the federation `name`: this fold's, with these settings changed."""
        file = self.folder / f"fold-{self.number}-{name}.yaml"
        run = self.folder / "runs" / file.stem
        if not ((run / "metrics.json").exists() and metrics_of(run)["finished"]):
            file.write_text(yaml.safe_dump(self.settings | dict(changes), sort_keys=False), encoding="utf-8")
            print(run, measure(sys.executable, "-m", "fedpipeline", "run-federation", file, "--out", run), flush=True)
        return run

    def score(self, run: Path) -> dict[str, dict[str, dict[str, float]]]:
        """The run's scores on the test subjects, by case, class and metric."""
        fedpipeline.segment(self.test_cases, run / "test", model=run)
        evaluation = fedpipeline.evaluate(run / "test", self.folder / "sites")
        assert not evaluation.failed, evaluation.failed
        return dict(evaluation.cases)


def folds_of(dataset: str, download: Path, out: Path) -> Sequence[Fold]:
    if not (out / "fold-3.yaml").exists():
        script = Path(__file__).parent.parent / "data_prep/stroke.py"
        subprocess.run([sys.executable, script, dataset, download, out], check=True)
    return [Fold(out, number) for number in (1, 2, 3)]


def metrics_of(run: Path) -> dict[str, Any]:
    metrics: dict[str, Any] = json.loads((run / "metrics.json").read_bytes())
    return metrics
