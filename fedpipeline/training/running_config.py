"""The config that MONAI is running, for the functions that it calls."""

import inspect
from typing import Any

from monai.bundle import ConfigWorkflow

from fedpipeline.errors import UsageError


def running_workflow() -> ConfigWorkflow | None:
    """The innermost workflow that is evaluating a config, or None where a bare parser does.

    It walks up the call stack, because nothing else works. MONAI gives a config's expressions neither the path of their
    file nor the parser, and resolves a reference to another file against the working folder. Stored bundles also call
    `bundle_root()` without any argument.
    """
    frame = inspect.currentframe()
    while frame:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
        frame = frame.f_back
    return None


def running_config() -> dict[str, Any]:
    """Its top-level keys, with the overrides of the command line or of MONAI Label. Empty under a bare parser."""
    return dict(workflow.parser.get()) if (workflow := running_workflow()) else {}


def bundle_root() -> str:
    """The folder of the bundle whose config is being run.

    A fixed default would make a moved or copied bundle load another one's weights without a word.
    """
    if not (workflow := running_workflow()):
        raise UsageError("Run this config as a MONAI workflow, or set its `bundle_root`.")
    return str(workflow.config_root_path.parent)
