"""What the values of a site's labels mean, and which classes they cannot tell apart."""

from collections.abc import Mapping, Sequence
from typing import Final, Literal

BACKGROUND = "background"
OTHER: Final = "other"  # as the background's value: every value that is not listed
# Each key is a class, a group of classes such as "left_hippocampus + right_hippocampus", or the background.
Labelling = Mapping[str, Sequence[int] | Literal["other"]]
Values = Mapping[str, Sequence[int]]  # the same, without "other"


def members_of(key: str) -> list[str]:
    """The classes that a key of a labelling names."""
    return [name.strip() for name in key.split("+")]


def agrees_with(stated: Values, meanings: Mapping[int, str]) -> bool:
    """Whether a site's `stated` values number the classes as a label's own names do, which give these `meanings`."""
    values = {name: each for key, each in stated.items() for name in members_of(key) if name != BACKGROUND}
    named = set(meanings.values()) - {BACKGROUND}
    alike = {name for value, name in meanings.items() if value in values.get(name, ())}
    return alike == named & values.keys()


def channel_of(key: str, classes: Sequence[str]) -> int:
    """The output channel that stands for a key in conformed labels: its first class's, or the background's 0."""
    return min(classes.index(name) + 1 if name in classes else 0 for name in members_of(key))


def groups_of(keys: Sequence[str], classes: Sequence[str]) -> tuple[int, ...]:
    """For each output channel, the channel that stands for it in labels with these keys.

    A class that was drawn by itself stands for itself, and the classes of a group share one channel. A class that was
    not drawn is unknown: it may lie anywhere in the background, so 0 stands for it.
    """
    channels = {name: channel_of(key, classes) for key in keys for name in members_of(key)}
    return 0, *(channels.get(name, 0) for name in classes)


def merged_groups(groups: Sequence[int], merged: Sequence[int]) -> tuple[int, ...]:
    """The groups of coarser classes, where `merged` gives each output channel's coarser one.

    Coarser classes that share a group are one group, and those that share the background's are unknown.
    """
    joined = list(range(max(merged) + 1))
    for channel, group in enumerate(groups):
        first, second = sorted((joined[merged[channel]], joined[merged[group]]))
        joined = [first if each == second else each for each in joined]
    return tuple(joined)
