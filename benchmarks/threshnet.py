"""The tissue paper's Tables I to III: white matter at three IBSR sites, split by slice and by subject.

python -m benchmarks.threshnet IBSR OUT

Either preset gets the paper's task: white matter only, slices drawn evenly, and no augmentation but mirroring.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.by_slice import scored_slices, slice_scores
from benchmarks.page import spread, table
from benchmarks.prepared import prepared
from benchmarks.study import Study, experiment, options
from fedpipeline.datasets.cohort import load_record
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.runs.course import federation_rounds
from fedpipeline.training.bundle import Bundle, complete, without_copy

ROUNDS = 10
PARTITIONS = ("10-4-4", "6-6-6")
MODELS = {  # the arm and the bundle of each
    "ThreshNet, local": ("alone", "threshnet"),
    "with the refiner, local": ("alone", "refiner"),
    "with the refiner, federated": ("federated", "refiner"),
}
MEANS = {"voxel_dice": "Dice over voxels", "sensitivity": "sensitivity", "specificity": "specificity", "mae": "MAE"}
# Each site's Dice, sensitivity, specificity and MAE in the paper, in the order of MODELS.
# It prints one MAE as 0.068, which that site's other scores rule out.
PUBLISHED = {
    "10-4-4": (
        ((0.7663, 0.9348, 0.9722, 0.0303), (0.7974, 0.8985, 0.9833, 0.0207), (0.7918, 0.9546, 0.9753, 0.0264)),
        ((0.9425, 0.9329, 0.9972, 0.0059), (0.8909, 0.9107, 0.9939, 0.0091), (0.9335, 0.9484, 0.9968, 0.0061)),
        ((0.9345, 0.9597, 0.9952, 0.0068), (0.9247, 0.9596, 0.9961, 0.0055), (0.9515, 0.9579, 0.9972, 0.0049)),
    ),
    "6-6-6": (
        ((0.7762, 0.9352, 0.9735, 0.0282), (0.7704, 0.8908, 0.9749, 0.0313), (0.6625, 0.9006, 0.9620, 0.0403)),
        ((0.9290, 0.9096, 0.9977, 0.0066), (0.9373, 0.9421, 0.9956, 0.0073), (0.8931, 0.9095, 0.9951, 0.0083)),
        ((0.9424, 0.9752, 0.9947, 0.0062), (0.9424, 0.9566, 0.9959, 0.0065), (0.9361, 0.9758, 0.9961, 0.0048)),
    ),
}
Result = dict[str, dict[str, dict[str, float]]]  # by model, site and score


def train_and_score(split: str, settings: dict[str, Any], run: Path) -> Result:
    """Split by slice, every subject gives slices to both sides. Split by subject, the validation ones are scored."""
    seed, by_slice = settings["seed"], split == "slice"
    if by_slice:
        sites = settings["sites"].items()
        settings = settings | {"sites": {name: site | {"train": None, "validate": []} for name, site in sites}}
    first = "train#preprocessing#transforms#0"
    sampler = {f"{first}#_target_": "benchmarks.by_slice.TrainingSlices", f"{first}#split": seed} if by_slice else {}
    overrides = {
        name: {key: Bundle.shipped(name, "paper").overrides[key] for key in ("sampling", "scanner")} | sampler
        for name in ("threshnet", "refiner")
    }
    with experiment(settings | {"classes": ["wm"]}, run, overrides) as ready:
        federated = ready.record.train("federated", federation_rounds(ready.record, ready.transport))
        local = ready.record.train("alone", ready.separate_rounds("alone", federated.round)).memory

        def score(arm: str, name: str, site: str) -> dict[str, float]:
            bundle, cohort = ready.bundles[name], ready.cohorts[site]
            network, slicing = bundle.network().eval(), Slicing.of(bundle.config("inference"))
            network.load_state_dict(complete(name, local[site] if arm == "alone" else federated.models))
            subjects = [load_record(record, bundle.task) for record in (cohort.train if by_slice else cohort.validate)]
            return slice_scores(
                [
                    pair
                    for each in subjects
                    for pair in scored_slices(network, slicing, each, seed if by_slice else None)
                ]
            )

        return {model: {site: score(*source, site) for site in ready.cohorts} for model, source in MODELS.items()}


def sizes_table() -> str:
    def millions(name: str, preset: str) -> str:
        weights = without_copy(dict(Bundle.shipped(name, preset).network().named_parameters()))
        return f"{sum(each.numel() for each in weights.values()) / 1e6:.2f}"

    ours = [
        [f"`{preset}`", millions("threshnet", preset), millions("refiner", preset)] for preset in ("paper", "compact")
    ]
    return table(["millions of weights", "ThreshNet", "refiner"], [["the paper", "5.4", "8.6"], *ours])


def rows_of(partition: str, runs: Sequence[Result], *, published: bool) -> Iterator[list[str]]:
    for number, model in enumerate(MODELS):
        sites = [[run[model][site] for run in runs] for site in runs[0][model]]
        means = {key: [mean(site[key] for site in run[model].values()) for run in runs] for key in ("dice", *MEANS)}
        dice = [spread(each["dice"] for each in site) for site in sites]
        others = [f"{mean(means[key]):.{3 if key in ('voxel_dice', 'sensitivity') else 4}f}" for key in MEANS]
        yield [partition.replace("-", ":") * (not number), model, *dice, spread(means["dice"]), *others]
        if published:
            theirs = PUBLISHED[partition][number]
            overall, found, spared, wrong = map(mean, zip(*theirs, strict=True))
            cells = *(f"{site[0]:.3f}" for site in theirs), f"{overall:.3f}", "", f"{found:.3f}", f"{spared:.4f}"
            yield ["", *(cell and f"*{cell}*" for cell in ("the paper's", *cells, f"{wrong:.4f}"))]


def split_table(results: Mapping[str, Sequence[Result]], *, published: bool) -> str:
    rows = (row for partition, runs in results.items() for row in rows_of(partition, runs, published=published))
    return table(["ratio", "model", "Dice, site 1", "site 2", "site 3", "mean", *MEANS.values()], rows)


def main() -> None:
    parser = options(__doc__, rounds=ROUNDS)
    parser.add_argument("--splits", nargs="+", choices=["slice", "subject"], default=["slice", "subject"])
    given = parser.parse_args()
    study = Study.of(given)
    data = prepared(study.out / "data", "ibsr", given.download)
    study.show("sizes", sizes_table())
    for split in given.splits:
        results = study.results(
            {
                (split, name, seed): partial(train_and_score, split, study.settings(data / f"{name}.yaml", seed=seed))
                for seed in given.seeds
                for name in PARTITIONS
            }
        )
        runs = {name: [results[split, name, seed] for seed in given.seeds] for name in PARTITIONS}
        study.show(f"by {split}", split_table(runs, published=split == "slice"))


if __name__ == "__main__":
    main()
