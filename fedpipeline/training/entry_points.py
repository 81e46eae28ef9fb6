"""What a bundle's configs call under `monai.bundle run`, outside any federation."""

import inspect
import json
import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.engines import SupervisedEvaluator

from fedpipeline.datasets.cases import Case
from fedpipeline.datasets.cohort import Cohort, Record, find_cohort
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.datasets.inspection import require_sound
from fedpipeline.errors import InputError, UsageError
from fedpipeline.simulation.hospitals import simulate_hospital
from fedpipeline.storage import run_paths
from fedpipeline.tasks import Task
from fedpipeline.training import label_server_training
from fedpipeline.training.bundle import Bundle, complete, without_copy
from fedpipeline.training.trainers.base import SliceTrainer
from fedpipeline.training.weights import copy_of, read_tensors

log = logging.getLogger(__name__)
_in_use: list[object] = []  # the last cohort's subjects, so that its loaders need not read them again


def bundle_root() -> str:
    """The folder of the bundle whose config is being run.

    MONAI does not tell a config where it lies. A fixed default would make a moved or copied bundle
    load another one's weights without a word.
    """
    return str(_running_workflow().config_root_path.parent)


def cohort_in(dataset_dir: str | Path | None, task: Task) -> Cohort:
    """The subjects in a folder or, for None, those of a simulated hospital."""
    if given := label_server_training.given_cohort(_running_config()):
        return given
    cohort = find_cohort(folder := _folder(dataset_dir, task), task)
    notes, _in_use[:] = require_sound({str(folder): cohort}, task)
    for note in notes:
        log.info(note)
    return cohort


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
    running = _running_config()
    if served := bool(label_server_training.given_cohort(running)) and not output_dir:
        label_server_training.prepare(trainer, folder := Path(root), Task.of(running))
    else:
        out = next(path for path in run_paths(output_dir, name) if output_dir or not path.exists())
        if (out / "bundles").exists():
            raise UsageError(f"{out} already holds bundles. Give another --output_dir.")
        folder = out / "bundles" / name
    trainer.run()
    scores, weights = report(evaluator, cohort), copy_of(trainer.network.state_dict())
    data = "simulated subjects" if cohort.simulated else "subjects"
    origin = f"Trained by this bundle's train.json on {len(trainer.data_loader.subjects)} {data}."
    if served:
        origin = f"{Bundle(folder).config('metadata')['data_source']} Then, in MONAI Label: {origin}"
    bundle = Bundle(Path(root), {key: running[key] for key in running["stored_settings"]})
    bundle.write(folder, weights, origin=origin, scores=scores)
    if name == "threshnet":
        _refresh_refiner(bundle, weights, folder.parent / "refiner", origin)
    log.info("Saved under %s.", folder.parent)


def _refresh_refiner(threshnet: Bundle, weights: Mapping[str, Any], out: Path, origin: str) -> None:
    """Store the neighbouring refiner too, around the new ThreshNet, if it is built for one of these sizes."""
    refiner = Bundle(threshnet.root.resolve().parent / "refiner")
    if not (refiner.root / "models/model.pt").is_file():
        return
    ours, theirs = threshnet.config("inference"), refiner.config("inference")
    if (ours["sizes"], ours["classes"]) == (theirs["threshnet_sizes"], theirs["classes"]):
        models = {"threshnet": dict(weights), "refiner": without_copy(read_tensors(refiner.root / "models/model.pt"))}
        origin = f"The refiner: {refiner.config('metadata')['data_source']} Its ThreshNet was replaced: {origin}"
        refiner.write(out, complete("refiner", models), origin=origin, scores={})


def _running_config() -> dict[str, Any]:
    """Empty where a bare parser reads the config."""
    try:
        return dict(_running_workflow().parser.get())
    except UsageError:
        return {}


def _running_workflow() -> ConfigWorkflow:
    frame = inspect.currentframe()
    while frame:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
        frame = frame.f_back
    raise UsageError("Run this config as a MONAI workflow, or set its `bundle_root`.")


def _folder(dataset_dir: str | Path | None, task: Task) -> Path:
    return (
        simulate_hospital("north", Path(_scratch().name, task.name), task.name)
        if dataset_dir is None
        else Path(str(dataset_dir))
    )


@cache
def _scratch() -> TemporaryDirectory[str]:
    log.info("No dataset_dir is given, so the scans are simulated.")
    return TemporaryDirectory(prefix="fedpipeline-")
