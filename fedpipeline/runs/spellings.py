"""The ways in which people type a setting, brought to the one that `Settings` knows."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fedpipeline.tasks.classes import class_meant
from fedpipeline.tasks.labellings import BACKGROUND, members_of

CHOICES = ("task", "preset", "strategy", "matching", "discriminators", "planes")  # of lower-case words
LISTS = ("classes", "channels", "quantitative", "one_sided", "planes", "voxel_size")
# The words that say of each setting that it is not set.
UNSET = {"deadline": ("none", "never", "off", "no", "false"), "start_from": ("none",)}
NOTHING = {"patience": 0, "adapt_rounds": 0, "quantitative": [], "one_sided": []}  # what `none` means elsewhere


def as_meant(content: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with their choices in lower case, their lists as lists, and `none` and `all` as what they stand for."""
    meant = {key: _value(key, value) for key, value in content.items()}
    if isinstance(sites := meant.get("sites"), dict):
        meant["sites"] = {name: _site(site) if isinstance(site, dict) else site for name, site in sites.items()}
    return meant


def with_class_names(labels: Any, known: Iterable[str]) -> Any:
    """A site's `labels` with the `known` name of each class, so that `GM` and `Gray Matter` are `gm`."""
    if not isinstance(labels, dict):
        return labels
    known = [*known, BACKGROUND]

    def named(key: str) -> str:
        names = [class_meant(name, known) or name for name in members_of(key)]
        return key if names == members_of(key) else " + ".join(names)

    renamed = {named(str(key)): values for key, values in labels.items()}
    return renamed if len(renamed) == len(labels) else labels  # two words for one class are a mistake to be named


def _value(key: str, value: Any) -> Any:
    word = value.strip().lower() if isinstance(value, str) else None
    if word in UNSET.get(key, ()):
        return None
    if word == "none" and key in NOTHING:
        return NOTHING[key]
    if (key, word) in (("start_from", "shipped"), ("quorum", "all")):
        return word
    if key in LISTS:
        value = _listed(value)
    if key in CHOICES:
        return [_choice(each) for each in value] if isinstance(value, list) else _choice(value)
    return value


def _site(site: Mapping[str, Any]) -> dict[str, Any]:
    meant = {key: _value(key, value) if key == "start_from" else value for key, value in site.items()}
    if isinstance(labels := meant.get("labels"), dict):
        meant["labels"] = {
            key: "other" if _choice(values) == "other" else _listed(values) for key, values in labels.items()
        }
    return meant


def _choice(value: Any) -> Any:
    return re.sub("[- ]", "_", value.strip().lower()) if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    """`a, b` without brackets. Between two digits, a comma alone may be a decimal sign, and is left to be refused."""
    if isinstance(value, str) and "," in value and not re.search(r"(?<![A-Za-z_\d])\d+,\d", value):
        return [each.strip() for each in value.split(",")]
    return value
