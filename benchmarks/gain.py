"""What each of IBSR's three scanners gains by joining: Dice alone, federated, adapted and pooled.

python -m benchmarks.gain IBSR OUT
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.page import spread, table
from benchmarks.prepared import prepared
from benchmarks.study import Study, experiment, options
from fedpipeline.federation.messages import Models
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.runs.course import federate
from fedpipeline.tasks import TISSUE

ROUNDS = 35
ARMS = {
    "alone": "alone",
    "control": "alone, then adapted",  # as many steps as a site that joins and adapts
    "federated": "federated",
    "adapted": "federated, then adapted",
    "pooled": "pooled",
}
Metrics = dict[str, Any]


def compare(settings: Mapping[str, Any], run: Path, *, pooled: bool) -> Metrics:
    """The arms of `run-federation --compare` and the control. `elsewhere` is an arm's Dice at the other sites."""
    with experiment(settings, run) as ready:
        record, sites = ready.record, list(ready.cohorts)
        federated = federate(record, ready)
        alone, rounds = ready.separate_rounds("alone", federated.round), max(ready.settings.most_rounds // 4, 1)
        states = {"alone": record.train("alone", alone)}
        record.enter_scores("alone", alone.validate(states["alone"]))
        starts = {"control": replace(states["alone"], round=0), "adapted": State(models=federated.models)}
        for arm, start in starts.items():
            states[arm], scores = ready.adapt(start, rounds, arm)
            record.enter_scores(arm, scores)
        if pooled:
            record.enter_scores("pooled", ready.train_separately("pooled", record.start, federated.round))

        def abroad(models: Models, home: str) -> float:
            scores = replace(alone, sites=[site for site in sites if site != home]).validate(State(models=models))
            return mean(each["refiner"][f"dice_{name}"] for each in scores.values() for name in classes)

        classes = record.metrics["classes"]
        elsewhere = {arm: {site: abroad(state.memory[site], site) for site in sites} for arm, state in states.items()}
        return {"classes": classes, "sites": record.metrics["sites"], "elsewhere": elsewhere}


def compared(study: Study, file: Path, seeds: Sequence[int], *, pooled: bool = True) -> list[Metrics]:
    name = "sites" if pooled else "unpooled"
    jobs = {(name, seed): partial(compare, study.settings(file, seed=seed), pooled=pooled) for seed in seeds}
    return list(study.results(jobs).values())


def dice_of(run: Metrics, arm: str, sites: Sequence[str], bundle: str = "refiner") -> list[float]:
    """Each class's Dice, as a mean over these sites."""
    return [mean(run["sites"][site][arm][bundle][f"dice_{name}"] for site in sites) for name in run["classes"]]


def dice_elsewhere(run: Metrics, arm: str, home: str) -> float:
    if arm in run["elsewhere"]:
        return float(run["elsewhere"][arm][home])
    return mean(dice_of(run, arm, [site for site in run["sites"] if site != home]))


def gain_table(runs: Sequence[Metrics]) -> str:
    counts = {name: site["train"] for name, site in runs[0]["sites"].items()}
    groups = {f"{name}, {count} subjects": [name] for name, count in counts.items()} | {"mean": list(counts)}
    rows = []
    for group, sites in groups.items():
        for arm, name in ARMS.items():
            if arm not in runs[0]["sites"][sites[0]]:
                continue
            dice = [dice_of(run, arm, sites) for run in runs]
            base = "control" if arm == "adapted" else "alone"
            gains = [mean(each) - mean(dice_of(run, base, sites)) for each, run in zip(dice, runs, strict=True)]
            gain = "" if arm in ("alone", "control") else spread(gains, 4, sign="+")
            elsewhere = mean(dice_elsewhere(run, arm, site) for run in runs for site in sites)
            rows.append(
                [group * (arm == "alone"), name, *map(spread, zip(*dice, strict=True)), gain, f"{elsewhere:.3f}"]
            )
    return table(["site", "trained", *map(TISSUE.title, runs[0]["classes"]), "mean gain", "mean at other sites"], rows)


def main() -> None:
    parser = options(__doc__, rounds=ROUNDS)
    parser.add_argument("--unpooled", action="store_true", help="leave out the pooled run")
    given = parser.parse_args()
    study = Study.of(given)
    file = prepared(study.out / "data", "ibsr", given.download) / "scanners.yaml"
    runs = compared(study, file, given.seeds, pooled=not given.unpooled)
    study.show("gain, unpooled" if given.unpooled else "gain", gain_table(runs))


if __name__ == "__main__":
    main()
