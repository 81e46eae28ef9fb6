"""From what a user gave to whole settings: the task's defaults are filled in, and every mistake is named."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fedpipeline.errors import UsageError
from fedpipeline.runs.settings import Settings
from fedpipeline.runs.spellings import as_meant, with_class_names
from fedpipeline.tasks import DEFAULT_TASK, TASKS, Task, task_names
from fedpipeline.tasks.classes import side_of
from fedpipeline.tasks.task import FINE_TUNING_RATE, RULE

MOST_MISTAKES = 50  # that one message lists


def checked(content: Mapping[str, Any], source: object) -> Settings:
    """The settings that `content` gives. Its mistakes are raised as those of `source`."""
    given = {key: value for key, value in as_meant(content).items() if value is not None}
    if (task := TASKS.get(str(given.get("task", DEFAULT_TASK.name)))) is None:
        raise UsageError(f"{source}: `task` is {reprlib.repr(given['task'])}, but must be {task_names()}.")
    for key in ("rounds", "adapt_rounds", "steps", "deadline"):
        if re.fullmatch(r"[1-9]\d*\.\d\d0", text := str(given.get(key))):
            raise UsageError(f"{source}: `{key}` is {text}. Write {text.replace('.', '')}, or {float(text):g}.")
    preset = task.presets.get(str(given.get("preset"))) or task.presets["compact"]
    is_secure = str(given.get("secure_aggregation")).lower() in ("true", "yes", "on", "1")
    if is_secure and "strategy" not in given and preset["strategy"] == "matched":
        given = {"strategy": "fedavg", "weighted": False} | given  # the same mean, without the matching
    if given.get("quorum") == "all":  # with a deadline, leaving it out would mean a majority
        given["quorum"] = max(len(given["sites"]), 1) if isinstance(given.get("sites"), dict) else None
    if "start_from" in given:
        rounds = task.fine_tuning_rounds
        given = {"rounds": rounds, "validate_every": rounds // 2, "rate": FINE_TUNING_RATE} | given
    given = {**preset, **given}
    given.setdefault("first_epochs", given["local_epochs"])
    given.setdefault("weighted", given["strategy"] in ("fedavg", "fedprox"))
    if given["strategy"] == "fedprox":
        given.setdefault("proximal", 0.01)
    if given["strategy"] == "trimmed_mean":
        given.setdefault("trim", 0.2)
    try:
        return Settings.model_validate(_with_named_labels(_with_channels_and_classes(given, task), task))
    except ValidationError as error:
        raise UsageError(
            "\n".join(f"{source}: {_in_words(problem)}" for problem in error.errors()[:MOST_MISTAKES])
        ) from error


def as_fixed_classes(classes: list[Any], task: Task) -> list[Any]:
    """The task's own name for each class that it has, so that `GM` is `gm`."""
    fixed = {each.name for each in task.fixed_classes}
    return [str(name).lower() if str(name).lower() in fixed else name for name in classes]


def _with_channels_and_classes(given: dict[str, Any], task: Task) -> dict[str, Any]:
    """Fill in the task's channels and classes, unless its bundles fix them, and what follows from their names."""
    if not task.fixed_classes:
        given = {"channels": dict(task.channels), "classes": list(task.classes) or None} | given
    if task.tissues and isinstance(classes := given.get("classes"), list):
        given = _with_classes_as_labels(given, [str(name).lower() for name in classes], task)
    if isinstance(classes := given.get("classes"), list):
        given = given | {"classes": as_fixed_classes(classes, task)}
        if "sided" in task.planned and any(side_of(str(name)) for name in classes):
            given.setdefault("sided", True)
    if (rule := RULE.fullmatch(task.usual_rule or "")) and isinstance(channels := given.get("channels"), list | dict):
        named = (f"{name} {rule[2]} {rule[3]}" for name in channels if str(name).lower() == rule[1])
        given.setdefault("rule", next(named, None))
    return given


def _with_named_labels(given: dict[str, Any], task: Task) -> dict[str, Any]:
    """The sites' `labels` with the classes' own names."""
    classes, sites = given.get("classes"), given.get("sites")
    if not isinstance(sites, dict):
        return given
    known = [each.name for each in (*task.tissue_classes, *task.fixed_classes)]
    known = known or [str(name) for name in (classes if isinstance(classes, list) else [classes])]
    named = {
        name: site | {"labels": with_class_names(site["labels"], known)}
        for name, site in sites.items()
        if isinstance(site, dict) and "labels" in site
    }
    return given | {"sites": sites | named}


def _with_classes_as_labels(given: dict[str, Any], names: list[str], task: Task) -> dict[str, Any]:
    """A model of structures keeps all of them, so `classes` only says what the sites' labels count from 1."""
    given, sites = {key: value for key, value in given.items() if key != "classes"}, given.get("sites")
    as_usual = names in (list(task.classes), [each.name for each in task.tissue_classes if each.name in names])
    if as_usual or not isinstance(sites, dict):
        return given
    usual = {name: [value] if value > len(names) else [] for name, value in task.values.items()}
    labels = {name: [number, *usual.get(name, ())] for number, name in enumerate(names, 1)}
    filled = {name: {"labels": labels} | site if isinstance(site, dict) else site for name, site in sites.items()}
    return given | {"sites": filled}


def _in_words(problem: Mapping[str, Any]) -> str:
    # Pydantic also lists the type that it tried among the parts of a place.
    where = ".".join(
        str(part) for part in problem["loc"] if part != "[key]" and not re.match(r"constrained-|\w+[-\w]*\[", str(part))
    )
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}" if where else str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return f"`{where}` is missing."
    return f"`{where}` is {reprlib.repr(problem['input'])}. {problem['msg']}."
