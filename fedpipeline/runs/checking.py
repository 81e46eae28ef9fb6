"""`check`: what training would make of a site's folder, or of a whole federation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedpipeline.datasets.cohort import find_cohort
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.datasets.inspection import Check, inspect
from fedpipeline.datasets.listing import Listing
from fedpipeline.errors import UsageError
from fedpipeline.runs.settings import STROKE_CHANNELS, STROKE_CLASSES
from fedpipeline.runs.settings_file import read_file
from fedpipeline.storage import AnyPath
from fedpipeline.tasks import TISSUE, Task


def check(
    path: AnyPath,
    *,
    task: str | None = None,
    channels: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
) -> Check:
    """Read every case, and list the cases and all their problems. It writes nothing.

    Args:
        path: a site's folder, or a federation file, whose own settings then apply.
        task: "tissue", the default, or "stroke".
        channels: stroke's sequences. The default is dwi, tmax and ttp or, where there is no perfusion map, those of
            dwi and adc that are there.
        classes: the default is the task's or, for stroke without perfusion maps, one lesion.
    """
    path = Path(path)
    if path.is_file():
        read_file(path)  # refuse a wrong file at once
        from fedpipeline.runs.plan import make_plan  # bundles bring MONAI, which a folder need not wait for

        plan = make_plan(path, {}, {"task": task, "channels": channels, "classes": classes}, None)
        return inspect(plan.cohorts(), plan.recipe.task, everything=True)[0]
    listing = Listing.of(path)
    if task in (None, "tissue"):
        if channels or not set(classes or ()) <= set(TISSUE.classes):
            raise UsageError("Tissue reads a T1 and labels csf, gm and wm. For others, give --task stroke.")
        chosen = replace(TISSUE, classes=classes or TISSUE.classes)
    elif task == "stroke":
        channels = channels or _stroke_channels(path, listing)
        usual = STROKE_CLASSES if list(channels) == STROKE_CHANNELS else ["lesion"]
        chosen = Task(name="stroke", channels=dict.fromkeys(channels), classes=classes or usual)
    else:
        raise UsageError(f"The task is '{task}', but must be tissue or stroke.")
    return inspect({path.resolve().name: find_cohort(path, chosen, listing=listing)}, chosen, everything=True)[0]


def _stroke_channels(folder: Path, listing: Listing) -> list[str]:
    any_stroke = Task(name="stroke", channels=dict.fromkeys([*STROKE_CHANNELS, "adc"]), classes=STROKE_CLASSES)
    found = {role for case in find_cases(folder, any_stroke, listing) for role in case.files}
    diffusion: list[str] = [name for name in ("dwi", "adc") if name in found]
    return diffusion if diffusion and found.isdisjoint({"tmax", "ttp"}) else STROKE_CHANNELS
