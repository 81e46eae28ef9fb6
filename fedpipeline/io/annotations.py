"""Labels that were saved in MONAI Label: where they lie, whose they are, and what their values mean."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.io.volume import Volume, without_suffix
from fedpipeline.tasks.classes import class_meant
from fedpipeline.tasks.labellings import BACKGROUND, Values, agrees_with

WORKSPACE = ".monailabel"  # in a site's folder; `fedpipeline label` serves copies of the scans from its `studies`
RECORDS = "datastore_v2.json"
FINAL, DRAFT = ("labels", "final"), ("labels", "original")


def tag_of(path: Path) -> tuple[str, ...] | None:
    """`FINAL` for a label that a person submitted, `DRAFT` for a model's, and None for any other file."""
    return tag if (tag := path.parent.parts[-2:]) in (FINAL, DRAFT) else None


def identifier(path: Path) -> str:
    """MONAI Label's name for the scan that this file is, or labels."""
    return without_suffix(path.name).removesuffix(".seg")


def named_values(
    label: Volume, present: Collection[int], known: Iterable[str], stated: Values, *, ignore_others: bool
) -> dict[str, list[int]] | None:
    """The values of each `known` class whose segment is `present`, or None if the segments have no names.

    Slicer numbers segments in any order. One of another name means what its site has `stated` of its value, if the
    other segments are numbered as stated. Failing that it must be empty, unless `ignore_others` leaves it out.
    """
    segments, known = label.segments or _recorded(label), [*dict.fromkeys(known), BACKGROUND]
    meanings = {value: meaning for value, name in segments.items() if (meaning := class_meant(name, known))}
    if not segments or (label.segments and not meanings):
        return None  # Slicer's own names, such as Segment_1, say nothing
    # MONAI Label numbers a submitted label afresh, so the site's own values say nothing of it.
    if label.segments and agrees_with(stated, meanings):
        meanings = {value: key for key, each in stated.items() for value in each} | meanings
    values: dict[str, list[int]] = {}
    for value in (value for value in segments if value in present):
        if meaning := meanings.get(value):
            values.setdefault(meaning, []).append(value)
        elif not ignore_others:
            raise InputError(
                f"{label.path} has a segment '{segments[value]}', which is none of {known[:-1]}. Rename or remove it."
            )
    return values


def _recorded(label: Volume) -> Mapping[int, str]:
    path = label.path.resolve()
    if tag_of(path) != FINAL or not (records := path.parents[2] / RECORDS).is_file():
        return {}
    try:
        entry = json.loads(records.read_bytes())["objects"].get(identifier(path), {})
        segments: Sequence[Mapping[str, str]] = (
            entry.get("labels", {}).get("final", {}).get("info", {}).get("label_info")
        )
        names = {int(each["idx"]): str(each["name"]) for each in segments or ()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{records} is damaged, so the classes of {label.path} are unknown. Restore it.") from error
    # Slicer counts a skipped segment, such as a scribble, in `idx`, but not in the values that it exports.
    ranked = {rank: names[index] for rank, index in enumerate(sorted(names.keys() - {0}), 1)}
    return ranked if np.max(label.voxels) <= len(ranked) else names
