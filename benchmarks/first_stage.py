"""What ThreshNet adds: the federated refiner on its masks, on fixed thresholds and on blank masks.

python -m benchmarks.first_stage IBSR OUT

ThreshNet's row is that of `benchmarks.gain`, so give both the same OUT.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from benchmarks.gain import ROUNDS, Metrics, compared, dice_of
from benchmarks.page import spread, table
from benchmarks.prepared import prepared
from benchmarks.study import Study, experiment, federation_file, options
from fedpipeline.datasets.cohort import load_record
from fedpipeline.networks import ThreshNet
from fedpipeline.runs.course import federate
from fedpipeline.runs.federation_spec import FederationSpec
from fedpipeline.runs.recipe import Recipe
from fedpipeline.tasks import TISSUE
from fedpipeline.training.trainers.rewards import best_actions, slice_tallies

MASKS = {"fixed": "fixed thresholds", "blank": "blank masks"}


class FixedLevels(ThreshNet):
    """Gives every slice the same `actions` (class, 2), or blank masks for None."""

    def __init__(self, *, actions: Sequence[Sequence[int]] | None = None, **sizes: Any) -> None:
        super().__init__(**sizes)
        self.actions = actions

    def choose(self, view: Tensor) -> Tensor:
        blank = self.blank(view)
        return blank if self.actions is None else blank.new_tensor(self.actions).expand_as(blank)


def best_fixed_levels(spec: FederationSpec) -> list[list[int]]:
    """Each class's one pair of levels with the highest Dice over all sites' training slices."""
    bundle = Recipe(spec.settings).bundles["threshnet"]
    network, planes = bundle.network(), bundle.config("train")["planes"]
    assert isinstance(network, ThreshNet)
    subjects = (load_record(record, bundle.task) for cohort in spec.cohorts.values() for record in cohort.train)
    tallies = torch.cat([slice_tallies(network, subject, plane)[1] for subject in subjects for plane in planes])
    return best_actions(tallies.sum(0, keepdim=True))[0].tolist()


def train_on(masks: str, settings: Mapping[str, Any], run: Path) -> Metrics:
    levels = (
        best_fixed_levels(FederationSpec.read(federation_file(settings, run), {}, {})) if masks == "fixed" else None
    )
    stand_in = {"_target_": "benchmarks.first_stage.FixedLevels", "actions": levels}
    overrides: dict[str, dict[str, Any]] = {
        "threshnet": {f"network_def#{key}": value for key, value in stand_in.items()} | {"steps": 1},
        "refiner": {f"network_def#threshnet#{key}": value for key, value in stand_in.items()},
    }
    with experiment(settings, run, overrides) as ready:
        federate(ready.record, ready)
        return {"classes": ready.record.metrics["classes"], "sites": ready.record.metrics["sites"], "levels": levels}


def first_stage_table(arms: Mapping[str, Sequence[Metrics]]) -> str:
    rows, first = [], next(iter(arms.values()))
    sites = list(first[0]["sites"])
    for name, runs in arms.items():
        dice = [dice_of(run, "federated", sites) for run in runs]
        less = [mean(each) - mean(dice_of(run, "federated", sites)) for each, run in zip(dice, first, strict=True)]
        given = zip(*(dice_of(run, "federated", sites, "threshnet") for run in runs), strict=True)
        cells = [spread(each, 4) for each in zip(*dice, strict=True)]
        against = "" if runs is first else spread(less, 4, sign="+")
        rows.append([name, " / ".join(f"{mean(each):.2f}" for each in given), *cells, against])
    return table(
        ["refined from", "their own Dice", *map(TISSUE.title, first[0]["classes"]), "mean against ThreshNet"], rows
    )


def main() -> None:
    given = options(__doc__, rounds=ROUNDS).parse_args()
    study = Study.of(given)
    file = prepared(study.out / "data", "ibsr", given.download) / "scanners.yaml"
    results = study.results(
        {(m, seed): partial(train_on, m, study.settings(file, seed=seed)) for seed in given.seeds for m in MASKS}
    )
    arms = {name: [results[masks, seed] for seed in given.seeds] for masks, name in MASKS.items()}
    study.show("first stage", first_stage_table({"ThreshNet's masks": compared(study, file, given.seeds), **arms}))


if __name__ == "__main__":
    main()
