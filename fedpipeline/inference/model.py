"""A trained bundle on ONNX Runtime."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.cases import STROKE_HINT
from fedpipeline.imaging.slices import Slicing
from fedpipeline.machine import shipped_bundle
from fedpipeline.tasks import BUNDLES, Task


class Model:
    """The final model of a run folder, any one bundle's folder, or, for None, the shipped refiner."""

    def __init__(self, folder: Path | None, *, threads: int) -> None:
        bundle = shipped_bundle("refiner") if folder is None else _bundle_in(folder)
        providers = [p for p in onnxruntime.get_available_providers() if p == "CUDAExecutionProvider"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # slices run side by side instead, each within one core's cache
        options.log_severity_level = 3
        try:
            config = json.loads((bundle / "configs/inference.json").read_bytes())
            self.task, self.slicing = Task.of(config), Slicing.of(config)
            self.session = onnxruntime.InferenceSession(
                bundle / "models/model.onnx", options, [*providers, "CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise InputError(f"{bundle} is damaged ({error}). Copy the whole folder again.") from error
        self.threads, self.batch = threads, 32 if providers else 2

    def predict(self, image: np.ndarray) -> np.ndarray:
        """The probabilities of a conformed image."""
        with ThreadPoolExecutor(self.threads) as pool:
            return self.slicing.predict(image, self._run, batch=self.batch, map_=pool.map)

    def _run(self, slabs: np.ndarray) -> np.ndarray:
        return np.asarray(self.session.run(None, {"image": slabs})[0])


def _bundle_in(folder: Path) -> Path:
    for bundle in (*(folder / "bundles" / names[-1] for names in BUNDLES.values()), folder):
        if (bundle / "models/model.onnx").is_file():
            return bundle
    if (folder / "checkpoints").is_dir():
        raise UsageError(f"{folder} is an unfinished run. Repeat its run-federation command to finish it.")
    raise UsageError(f"{folder} holds no trained model. Give a run folder or a bundle's folder. {STROKE_HINT}")
