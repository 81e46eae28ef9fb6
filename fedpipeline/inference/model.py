"""A trained bundle on ONNX Runtime."""

import json
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from fedpipeline.bundle_config import task_of
from fedpipeline.errors import InputError, UsageError
from fedpipeline.inference.outputs import Prediction
from fedpipeline.inference.stamps import digest_of_files, digest_of_model
from fedpipeline.io.volume import Volume
from fedpipeline.machine import shipped_bundle
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import conform, restore
from fedpipeline.preprocessing.onnx_session import session
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.tasks import SHIPPED_TASK, TASKS
from fedpipeline.tasks.builtin import NO_WEIGHTS_HINT


class Model:
    """The final model of a run folder, any one bundle's folder, or, for None, the shipped refiner.

    `name` tells its weights from others in a table. `digest` also changes with its config and with the release.
    """

    def __init__(self, folder: Path | None) -> None:
        bundle = shipped_bundle(SHIPPED_TASK.bundles[-1]) if folder is None else _bundle_in(folder)
        config_file, network_file = bundle / "configs/inference.json", bundle / "models/model.onnx"
        try:
            config = json.loads(config_file.read_bytes())
            self.task, self.slicing = task_of(config), Slicing.of(config)
            self.session = session(network_file, gpu=True)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise InputError(f"{bundle} is damaged ({error}). Copy the whole folder again.") from error
        self.digest = digest_of_model([config_file, network_file])
        self.name = f"{'trained' if folder else 'shipped'}-{digest_of_files([network_file])[:8]}"
        self.batch = 32 if "CUDAExecutionProvider" in self.session.get_providers() else 2

    def predict(self, scans: Sequence[Volume], sequence: str, pool: Executor) -> Prediction:
        image, geometry = conform(scans, self.task, pool.map)
        probabilities = self.probabilities(image, pool)
        mask = restore(probabilities, geometry, self.task.mask_values, pool.map)
        return Prediction(self.task, scans[0], sequence, image, geometry, probabilities, mask)

    def probabilities(self, image: np.ndarray, pool: Executor) -> ClassMaps:
        """Each class's probabilities in a conformed image. The `pool` shares out its slabs."""
        return self.slicing.predict(image, self._run, batch=self.batch, map_=pool.map)

    def _run(self, slabs: np.ndarray) -> np.ndarray:
        return np.asarray(self.session.run(None, {"image": slabs})[0])


def _bundle_in(folder: Path) -> Path:
    for bundle in (*(folder / "bundles" / task.bundles[-1] for task in TASKS.values()), folder):
        if (bundle / "models/model.onnx").is_file():
            return bundle
    if (folder / "checkpoints").is_dir():
        raise UsageError(f"{folder} is an unfinished run. Repeat its run-federation command to finish it.")
    raise UsageError(f"{folder} holds no trained model. Give a run folder or a bundle's folder. {NO_WEIGHTS_HINT}")
