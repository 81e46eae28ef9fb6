"""Training as MONAI Label asks for it: on its list of labelled scans, from the bundle's weights and into them."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedpipeline.datasets.cohort import Cohort, Record, find_cohort, load_record
from fedpipeline.datasets.served_scans import site_of
from fedpipeline.errors import InputError
from fedpipeline.io.annotations import tag_of
from fedpipeline.storage import atomically
from fedpipeline.tasks import Task
from fedpipeline.tasks.task import FINE_TUNING_RATE
from fedpipeline.training.trainers.base import SliceTrainer

BACKUP = "model-before-training.pt"
SITE_LABELS = "labels.json"  # beside the served bundles: what the values of the site's earlier labels mean


def given_cohort(config: Mapping[str, Any]) -> Cohort | None:
    """The data lists that were put in place of the config's own, if any were."""
    train, validate = (config.get(part, {}).get("dataset", {}).get("data") for part in ("train", "validate"))
    if not isinstance(train, list):
        return None

    def named(records: object) -> list[Record]:
        return [{"name": Path(each["label"]).name, **each} for each in records] if isinstance(records, list) else []

    return Cohort(named(train), named(validate))


def prepare(trainer: SliceTrainer, root: Path, task: Task) -> None:
    """Fit the schedule to the epochs that were asked for, and add the site's earlier labels, but for its validation."""
    trainer.epochs, loader = trainer.state.max_epochs or 1, trainer.data_loader
    if (weights := root / "models/model.pt").exists():
        trainer.scale_rates(FINE_TUNING_RATE)
        if not weights.with_name(BACKUP).exists():
            with atomically(weights.with_name(BACKUP)) as draft:
                shutil.copyfile(weights, draft)
    loader.subjects += [load_record(record, task) for record in _earlier_labels(root, task)]
    if not loader.subjects:
        raise InputError("There is no labelled scan to train on. Submit a label first.")


def with_earlier_labels(cohort: Cohort, root: Path, task: Task) -> Cohort:
    """All that the bundle at `root` will train on."""
    return replace(cohort, train=cohort.train + _earlier_labels(root, task))


def _earlier_labels(root: Path, task: Task) -> list[Record]:
    """The training subjects of the site that the bundle is served to, but for those that MONAI Label lists itself."""
    if not (site := site_of(bundles := root.resolve().parent)):
        return []
    values = json.loads(path.read_bytes()) if (path := bundles.with_name(SITE_LABELS)).is_file() else None
    return [each for each in find_cohort(site, task, values=values).train if not _submitted(each)]


def _submitted(record: Record) -> bool:
    return isinstance(record.get("label"), Path) and tag_of(record["label"]) is not None
