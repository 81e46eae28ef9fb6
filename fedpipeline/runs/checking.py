"""`check`: what training would make of a site's folder, or of a whole federation."""

from collections.abc import Sequence
from pathlib import Path

from fedpipeline.datasets.inspection import Check
from fedpipeline.runs.federation_spec import FederationSpec
from fedpipeline.storage import AnyPath
from fedpipeline.tasks import SHIPPED_TASK


def check(
    path: AnyPath,
    *,
    task: str | None = None,
    channels: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
) -> Check:
    """Read every case as `run_federation` would, and list the cases and all their problems. It writes nothing.

    Args:
        path: a site's folder, or a federation file, whose own settings then apply.
        task, channels, classes: as for `run_federation`.
    """
    path = Path(path)
    arguments = {"task": task, "channels": channels and list(channels), "classes": classes and list(classes)}
    if task == SHIPPED_TASK.name and not path.is_file():
        arguments["start_from"] = "shipped"  # so that the labels need not draw every structure
    file, sites = (path, {}) if path.is_file() else (None, {path.resolve().name: path})
    spec, inspection = FederationSpec.read(file, sites, arguments).inspected(everything=True)
    if file and not inspection.check.problems:
        from fedpipeline.runs.recipe import Recipe  # it brings MONAI, which a folder need not wait for

        recipe = Recipe(spec.settings)
        recipe.first_state()  # both refuse weights that do not fit
        recipe.own_models()
    return inspection.check
