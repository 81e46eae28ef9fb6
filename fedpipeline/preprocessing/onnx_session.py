"""ONNX Runtime, set up once for the brain extractor and the models."""

from pathlib import Path

import onnxruntime


def session(path: Path, *, gpu: bool = False, keep_memory: bool = True) -> onnxruntime.InferenceSession:
    """It runs on one thread: callers run slices or sites side by side instead, each within one core's cache.

    With `keep_memory` it holds its buffers from call to call, which pays where there are many.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.enable_mem_pattern = False  # it plans anew for each size of slab
    options.enable_cpu_mem_arena = keep_memory
    cuda = [name for name in onnxruntime.get_available_providers() if gpu and name == "CUDAExecutionProvider"]
    return onnxruntime.InferenceSession(path, options, [*cuda, "CPUExecutionProvider"])
