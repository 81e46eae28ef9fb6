"""A trained bundle on ONNX Runtime."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.conform import conform, restore
from fedpipeline.imaging.slices import Slicing
from fedpipeline.imaging.volume import Volume
from fedpipeline.machine import shipped_bundle
from fedpipeline.tissues import mask_values


class Model:
    """The refiner of a run folder, any one bundle's folder, or, for None, the shipped refiner."""

    def __init__(self, folder: Path | None, *, threads: int) -> None:
        bundle = shipped_bundle("refiner") if folder is None else _bundle_in(folder)
        providers = [p for p in onnxruntime.get_available_providers() if p == "CUDAExecutionProvider"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # slices run side by side instead, each within one core's cache
        options.log_severity_level = 3
        try:
            config = json.loads((bundle / "configs/inference.json").read_bytes())
            self.classes: list[str] = config["classes"]
            self.slicing = Slicing(planes=config["planes"], context=config["context"], position=config["position"])
            self.session = onnxruntime.InferenceSession(
                bundle / "models/model.onnx", options, [*providers, "CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise InputError(f"{bundle} is damaged ({error}). Copy the whole folder again.") from error
        self.threads, self.batch = threads, 32 if providers else 2

    def predict(self, scan: Volume) -> tuple[np.ndarray, float]:
        """The mask on the scan's grid, and the mL of the scan that are not background."""
        image, geometry = conform(scan)
        with ThreadPoolExecutor(self.threads) as pool:
            probabilities = self.slicing.predict(image, self._run, batch=self.batch, map_=pool.map)
        box = np.prod([side.stop - side.start for side in geometry.box])
        foreground_ml = float(np.count_nonzero(image) / image.size * box * scan.voxel_ml)
        return restore(probabilities, geometry, mask_values(self.classes)), foreground_ml

    def _run(self, slabs: np.ndarray) -> np.ndarray:
        return np.asarray(self.session.run(None, {"image": slabs})[0])


def _bundle_in(folder: Path) -> Path:
    for bundle in (folder / "bundles/refiner", folder):
        if (bundle / "models/model.onnx").is_file():
            return bundle
    if (folder / "checkpoints").is_dir():
        raise UsageError(f"{folder} is an unfinished run. Repeat its run-federation command to finish it.")
    raise UsageError(f"{folder} holds no trained model. Give a run folder or a bundle's folder.")
