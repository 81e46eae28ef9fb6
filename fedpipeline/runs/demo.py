"""The demo: a federation of three simulated hospitals, whose scans lie in its run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpipeline.runs.defaults import checked
from fedpipeline.runs.settings import Settings
from fedpipeline.simulation.hospitals import HOSPITALS, VENTRICLES, require_simulated, simulate_hospital, subject_names
from fedpipeline.tasks import DEFAULT_TASK, task_named

DEFAULTS = {"rounds": 16, "validate_every": 0, "adapt_rounds": 0}


def demo_settings(given: Mapping[str, Any], run: Path) -> Settings:
    """The demo's settings, with those that the user has `given`."""
    task = task_named(given.get("task", DEFAULT_TASK.name))
    # Other classes have other labels, which must not be taken for those of an earlier demo in this folder.
    sites, folder = {}, run / "simulated" / "-".join([task.name, *given.get("classes", ())])[:200]
    for hospital in HOSPITALS:
        *train, last = subject_names(hospital, task)
        sites[hospital] = {
            "path": (folder / hospital).resolve(),
            "train": train,
            "validate": [last],
        }
    classes = {} if task.classes else {"classes": list(VENTRICLES)}
    settings = checked({**DEFAULTS, **classes, **given, "sites": sites}, "settings")
    require_simulated(settings.model_task())
    return settings


def simulate_sites(settings: Settings) -> None:
    """Write each hospital's scans, unless they are there."""
    for name, site in settings.sites.items():
        assert site.path
        simulate_hospital(name, site.path, settings.model_task())
