"""ONNX Runtime, set up once for the brain extractor and the models."""

from pathlib import Path

import onnxruntime


def session(path: Path, *, gpu: bool = False) -> onnxruntime.InferenceSession:
    """It runs on one thread: callers run slices or sites side by side instead, each within one core's cache."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.enable_mem_pattern = False  # it plans anew for each size of slab
    cuda = [name for name in onnxruntime.get_available_providers() if gpu and name == "CUDAExecutionProvider"]
    return onnxruntime.InferenceSession(path, options, [*cuda, "CPUExecutionProvider"])
