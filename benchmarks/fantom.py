"""FANTOM's table, and the strategies that it is compared with, over three folds.

python -m benchmarks.fantom spes|isles2022|bonbid DOWNLOAD OUT

Scores are means over a fold's test subjects that have a lesion.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.page import spread, table
from benchmarks.prepared import prepared
from benchmarks.study import Job, Study, experiment, options, remembered
from fedpipeline.federation.messages import Scores
from fedpipeline.io.labels import read_label
from fedpipeline.runs.course import federate, federation_rounds
from fedpipeline.runs.defaults import checked

ROUNDS = 20
ROWS = {"pooled": "pooled", "none": "no discriminators", "shared": "shared ones", "local": "local ones"}
STRATEGIES: dict[str, tuple[str, dict[str, Any]]] = {  # each one's name and settings
    "fedavg": ("FedAvg, weighted by slices", {"strategy": "fedavg"}),
    "fedprox": ("FedProx, likewise", {"strategy": "fedprox"}),
    "mean": ("the plain mean", {"strategy": "fedavg", "weighted": False}),
    "fedma": ("FedMA, layer by layer", {"strategy": "fedma"}),
    "matched": ("one-shot matching", {"strategy": "matched"}),
}
METRICS = {"dice": "Dice", "precision": "precision", "sensitivity": "recall"}
Settings = dict[str, Any]
Result = dict[str, Any]


def tested(settings: Settings) -> Settings:
    """A fold whose sites score their test subjects with a lesion. Nothing is chosen on its validation subjects."""

    def test_subjects(site: Settings) -> Iterator[str]:
        for case in sorted(site["path"].iterdir()):
            labels = [path for name in ("seg", *settings["classes"]) for path in case.glob(f"{case.name}_{name}.*")]
            if case.name not in site["train"] + site["validate"] and any(read_label(p).voxels.any() for p in labels):
                yield case.name

    sites = {name: site | {"validate": list(test_subjects(site))} for name, site in settings["sites"].items()}
    return settings | {"sites": sites}


def over_subjects(scores: Mapping[str, Scores], settings: Settings) -> dict[str, float]:
    each = [scores[name]["sumnet_fantom"] for name, site in settings["sites"].items() for _ in site["validate"]]
    return {key: mean(subject[key] for subject in each) for key in each[0]}


def federated(settings: Settings, run: Path) -> Result:
    with experiment(settings, run) as ready:
        rounds = federation_rounds(ready.record, ready.transport)

        def after(count: int) -> dict[str, float]:
            return over_subjects(
                rounds.validate(ready.record.train("federated", replace(rounds, rounds=count))), settings
            )

        first, last = remembered(run / "first.json", partial(after, 1)), after(rounds.rounds)
        traffic = [
            s["bytes_up"] + s["bytes_down"] for each in ready.record.metrics["rounds"] for s in each["sites"].values()
        ]
        return {"first": first, "last": last, "megabytes": mean(traffic) / 1e6}


def pooled(settings: Settings, run: Path) -> Result:
    with experiment(settings, run) as ready:
        scores = ready.train_separately("pooled", ready.record.start, ready.settings.most_rounds)
        return {"last": over_subjects(scores, settings)}


def alone(settings: Settings, run: Path) -> None:
    with experiment(settings, run) as ready:
        ready.record.write_bundles(federate(ready.record, ready))


def discriminator_jobs(folds: Mapping[int, Settings], rows: Sequence[str]) -> dict[tuple[str, int], Job]:
    return {
        (row, number): partial(pooled, fold) if row == "pooled" else partial(federated, fold | {"discriminators": row})
        for number, fold in folds.items()
        for row in rows
    }


def discriminator_table(study: Study, folds: Mapping[int, Settings], rows: Sequence[str]) -> str:
    results, any_fold = study.results(discriminator_jobs(folds, rows)), next(iter(folds.values()))
    rule = spread(results[rows[0], number]["last"]["rule_dice"] for number in folds)
    lines = [[f"the rule `{any_fold['rule']}`", "all", rule, "", "", ""]]
    for row in rows:
        runs = [results[row, number] for number in folds]
        traffic = "" if row == "pooled" else f"{mean(run['megabytes'] for run in runs):.2f}"
        for name in any_fold["classes"]:
            cells = [spread(run["last"][f"{metric}_{name}"] for run in runs) for metric in METRICS]
            lines.append([ROWS[row] if row == "pooled" else f"federated, {ROWS[row]}", name, *cells, traffic])
    count = sum(len(site["validate"]) for fold in folds.values() for site in fold["sites"].values())
    return table([f"{count} test subjects", "class", *METRICS.values(), "MB a site and round"], lines)


def separate_starts(study: Study, folds: Mapping[int, Settings]) -> dict[int, Settings]:
    """The folds, with each site bringing a model that it trained from a seed of its own, for a third of the rounds."""
    jobs = {
        ("alone", name, number): partial(
            alone,
            fold
            | {
                "seed": seed,
                "rounds": -(-checked(fold, "fold").most_rounds // 3),
                "sites": {name: site | {"validate": []}},
            },
        )
        for number, fold in folds.items()
        for seed, (name, site) in enumerate(fold["sites"].items(), 1)
    }
    study.results(jobs)
    return {
        number: fold
        | {"sites": {n: s | {"start_from": study.run_folder(("alone", n, number))} for n, s in fold["sites"].items()}}
        for number, fold in folds.items()
    }


def strategy_table(study: Study, folds: Mapping[int, Settings]) -> str:
    def key(start: str, strategy: str, number: int) -> tuple[object, ...]:
        return ("local", number) if (start, strategy) == ("shared", "matched") else (start, strategy, number)

    starts = {"shared": folds, "separate": separate_starts(study, folds)}
    results = study.results(
        {
            key(start, strategy, number): partial(federated, each[number] | changes)
            for number in folds
            for start, each in starts.items()
            for strategy, (_, changes) in STRATEGIES.items()
        }
    )
    classes, lines = next(iter(folds.values()))["classes"], []

    def cell(runs: Sequence[Result], when: str, metric: str) -> str:
        return spread(mean(run[when][f"{metric}_{name}"] for name in classes) for run in runs)

    for start in starts:
        for strategy, (name, _) in STRATEGIES.items():
            runs = [results[key(start, strategy, number)] for number in folds]
            first = "" if strategy == "fedma" else cell(runs, "first", "dice")  # it has no joint model yet
            traffic = f"{mean(run['megabytes'] for run in runs):.2f}"
            lines.append([start, name, first, *(cell(runs, "last", metric) for metric in METRICS), traffic])
    return table(["start", "strategy", "Dice after one round", *METRICS.values(), "MB a site and round"], lines)


def main() -> None:
    parser = options(__doc__, rounds=ROUNDS, seeds=False)
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="these rows of FANTOM's table, and no strategies")
    given = parser.parse_args()
    given.out /= given.dataset
    study = Study.of(given)
    data = prepared(study.out / "data", "stroke", given.dataset, given.download)
    folds = {number: tested(study.settings(data / f"fold-{number}.yaml")) for number in given.folds}
    study.show("discriminators", discriminator_table(study, folds, given.rows or list(ROWS)))
    if not given.rows:
        study.show("strategies", strategy_table(study, folds))


if __name__ == "__main__":
    main()
