"""Opening what earlier releases stored. No other code knows of them, but for `training/migration.py`."""

from collections.abc import Iterable, Sequence
from typing import Any

from fedpipeline.tasks import Task, task_named

NORMALISED_UP_TO_0_3 = {"dwi", "b0", "b1000", "trace", "flair", "t1", "t1c", "t2"}


def stored_task(name: str, *, quantitative: Sequence[str] | None = None, **fields: Any) -> Task:
    """The task of a bundle's config, which calls this as `fedpipeline.training.Task`.

    Up to 0.3.0 a config had no `quantitative`, and fewer names were normalised. Its model goes on seeing what it saw.
    """
    if quantitative is None:
        quantitative = _kept_up_to_0_3(fields["channels"])
    return task_named(name, quantitative=quantitative, **fields)


def migrated_settings(content: dict[str, Any]) -> dict[str, Any]:
    """A run's federation file, with what its release did without saying so."""
    release = str(content["versions"].get("fedpipeline")) if isinstance(content.get("versions"), dict) else ""
    if release.startswith(("0.1.", "0.2.", "0.3.")) and content.get("task") == "stroke":
        kept = _kept_up_to_0_3(map(str, content.get("channels") or ()))
        return {"quantitative": kept, "one_sided": [], "sided": False} | content
    if release.startswith(("0.1.", "0.2.", "0.3.", "0.4.")) and content.get("task", "tissue") == "tissue":
        return {"all_csf": False} | content  # up to 0.4.0, CSF was the ventricles
    return content


def _kept_up_to_0_3(channels: Iterable[str]) -> list[str]:
    """The channels that those releases did not normalise, and this one would."""
    stroke = task_named("stroke")
    return [c for c in channels if c.lower() not in NORMALISED_UP_TO_0_3 and stroke.scaling_of(c) == "weighted"]
