"""What a bundle's configs call under `monai.bundle run`, outside any federation."""

import json
import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monai.engines import SupervisedEvaluator

from fedpipeline.datasets.cases import Case
from fedpipeline.datasets.cohort import Cohort, Record, find_cohort
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.datasets.inspection import inspect
from fedpipeline.datasets.planning import plan
from fedpipeline.errors import InputError, UsageError
from fedpipeline.reporting.learned import unlearned_classes, unlearned_notice
from fedpipeline.simulation.hospitals import simulate_hospital
from fedpipeline.storage import choose_run_folder, together
from fedpipeline.tasks import Task
from fedpipeline.tasks.task import FINE_TUNING_RATE
from fedpipeline.training import label_server_training
from fedpipeline.training.bundle import Bundle, complete, without_copy
from fedpipeline.training.running_config import running_config, running_workflow
from fedpipeline.training.trainers.base import SliceTrainer
from fedpipeline.training.validation import training_dice
from fedpipeline.training.weights import copy_of, load_weights, read_tensors

# The top-level keys of a config that say where one call reads and writes, or that wire its parts together. All others
# describe the model, and are stored with it.
OF_ONE_CALL = {"imports", "bundle_root", "dataset_dir", "output_dir", "seed", "threshnet_weights", "weights_file"}
OF_ONE_CALL |= {"device", "task", "slicing", "network_def", "network", "cohort", "train", "validate"}
OF_ONE_CALL |= {"initialize", "training", "run"}
log = logging.getLogger(__name__)
_in_use: list[object] = []  # the last cohort's subjects, so that its loaders need not read them again


def cohort_in(dataset_dir: str | Path | None, task: Task) -> Cohort:
    """The subjects in a folder or, for None, those of a simulated hospital."""
    if given := label_server_training.given_cohort(running_config()):
        return given
    cohort = find_cohort(folder := _folder(dataset_dir, task), task)
    inspection = inspect({str(folder): cohort}, task, all_classes=not task.structure_classes).require_sound()
    _in_use[:] = inspection.subjects
    for note in inspection.check.notes:
        log.info(note)
    return cohort


def plan_from_data() -> None:
    """Fill in the keys of the running config that are null and follow from the data, as a federation would."""
    workflow = running_workflow()
    assert workflow
    parser, task = workflow.parser, workflow.parser.get_parsed_content("task")
    keys = {key: "epochs" if key == "rounds" else key for key in task.planned}
    if unset := {key: name for key, name in keys.items() if parser[name] is None}:
        cohort = parser.get_parsed_content("cohort")
        cohort = label_server_training.with_earlier_labels(cohort, Path(parser.get_parsed_content("bundle_root")), task)
        inspection = inspect({"site": cohort}, task).require_sound()
        _in_use[:], planned = inspection.subjects, plan(inspection.summaries, task)
        parser.update({name: planned[key] for key, name in unset.items()})
        parser.parse(reset=True)


def evaluate_stored(root: str, weights_file: str) -> dict[str, float]:
    """Score a bundle's weights with the validation that its `train.json` defines, and print the scores."""
    overrides = {key: value for key, value in running_config().items() if key not in ("imports", "run")}
    workflow = Bundle(Path(root), overrides | {"bundle_root": root, "threshnet_weights": None}).workflow()
    workflow.parser.parse()
    load_weights(workflow.parser.get_parsed_content("network"), weights_file)
    return report(*(workflow.parser.get_parsed_content(key) for key in ("validate#evaluator", "cohort")))


def scans_in(dataset_dir: str | Path | None, task: Task) -> list[Record]:
    def record(case: Case) -> Record:
        try:
            return {"name": case.name, "image": case.scans_to_segment(task)}
        except InputError as error:
            return {"name": case.name, "problem": str(error)}

    return [record(case) for case in find_scans([_folder(dataset_dir, task)], task)]


def report(evaluator: SupervisedEvaluator, cohort: Cohort) -> dict[str, float]:
    """Validate, and print the scores."""
    if not cohort.validate:
        log.info("No subject is kept for validation.")
        return {}
    evaluator.run()
    scores = {name: round(value, 4) for name, value in evaluator.state.metrics.items()}
    print(json.dumps({"simulated": cohort.simulated, "subjects": len(cohort.validate), **scores}, indent=2))
    return scores


def train_alone(
    name: str,
    *,
    trainer: SliceTrainer,
    evaluator: SupervisedEvaluator,
    cohort: Cohort,
    root: str,
    output_dir: str | None,
) -> None:
    """Train, validate and store a new bundle under `output_dir`. Only MONAI Label changes the running bundle."""
    running, task = running_config(), trainer.data_loader.task
    if served := bool(label_server_training.given_cohort(running)) and not output_dir:
        label_server_training.prepare(trainer, folder := Path(root), task)
    else:
        out = choose_run_folder(output_dir, name, lambda path: not path.exists())
        if any(out.glob("bundles/*/[!.]*")):
            raise UsageError(f"{out} already holds bundles. Give another --output_dir.")
        folder = out / "bundles" / name
        if task.structure_classes:  # few sites have drawn them all, so the bundle's weights are the start
            load_weights(trainer.network, Path(root, "models/model.pt"))
            trainer.scale_rates(FINE_TUNING_RATE)
    trainer.run()
    scores, weights = report(evaluator, cohort), copy_of(trainer.network.state_dict())
    unlearned = unlearned_classes([scores | training_dice(evaluator, trainer.data_loader.subjects, scores)], task)
    if unlearned:
        log.warning(unlearned_notice(unlearned, task))
    data = "simulated subjects" if cohort.simulated else "subjects"
    origin = f"Trained by this bundle's train.json on {len(trainer.data_loader.subjects)} {data}."
    if served or task.structure_classes:
        origin = f"{Bundle(Path(root)).config('metadata')['data_source']} Then{', in MONAI Label' * served}: {origin}"
    bundle = Bundle(Path(root), {key: value for key, value in running.items() if key not in OF_ONE_CALL})
    with together(folder) as stage:  # a full disk must not leave half a bundle, or spoil the one that is served
        bundle.write(stage, weights, origin=origin, scores=scores, unlearned=unlearned)
    if name == "threshnet":
        _refresh_refiner(bundle, weights, folder.parent / "refiner", origin)
    log.info("Saved under %s.", folder.parent)


def _refresh_refiner(threshnet: Bundle, weights: Mapping[str, Any], out: Path, origin: str) -> None:
    """Store the neighbouring refiner too, around the new ThreshNet, if it is built for one of these sizes."""
    refiner = Bundle(threshnet.root.resolve().parent / "refiner")
    if not (refiner.root / "models/model.pt").is_file():
        return
    ours, theirs = threshnet.config("inference"), refiner.config("inference")
    tissues = list((refiner.task.tissues or refiner.task).classes)
    if (ours["sizes"], ours["classes"]) == (theirs["threshnet_sizes"], tissues):
        models = {"threshnet": dict(weights), "refiner": without_copy(read_tensors(refiner.root / "models/model.pt"))}
        origin = f"The refiner: {refiner.config('metadata')['data_source']} Its ThreshNet was replaced: {origin}"
        refiner.write(out, complete("refiner", models), origin=origin, scores={}, unlearned=refiner.task.unlearned)


def _folder(dataset_dir: str | Path | None, task: Task) -> Path:
    return (
        simulate_hospital("north", Path(_scratch().name, task.name), task)
        if dataset_dir is None
        else Path(str(dataset_dir))
    )


@cache
def _scratch() -> TemporaryDirectory[str]:
    log.info("No dataset_dir is given, so the scans are simulated.")
    return TemporaryDirectory(prefix="fedpipeline-")
