"""Federated brain-MRI segmentation for small hospitals."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedpipeline.evaluation import evaluate
    from fedpipeline.inference.segmentation import segment
    from fedpipeline.remote.joining import join
    from fedpipeline.remote.provisioning import provision
    from fedpipeline.remote.server import serve
    from fedpipeline.runs.checking import check
    from fedpipeline.runs.runner import run_federation

__version__ = "0.5.0"
__all__ = ["check", "evaluate", "join", "provision", "run_federation", "segment", "serve"]

# ONNX Runtime reports to its maker unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_HOMES = {
    "check": "runs.checking",
    "evaluate": "evaluation",
    "join": "remote.joining",
    "provision": "remote.provisioning",
    "run_federation": "runs.runner",
    "segment": "inference.segmentation",
    "serve": "remote.server",
}


def __getattr__(name: str) -> Any:
    """Import each function on first use, so that `segment` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fedpipeline' has no attribute {name!r}")
    return getattr(import_module(f"fedpipeline.{_HOMES[name]}"), name)
