"""What the conventions of the Decathlon and nnU-Net add to the names of files."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fedpipeline.datasets.file_names import LABEL, Named, channel_words, stem
from fedpipeline.errors import InputError
from fedpipeline.tasks import Task
from fedpipeline.tasks.classes import class_meant
from fedpipeline.tasks.sequences import T1, kind_of

NUMBERED = re.compile(r"(.+)_(00\d\d)")


@dataclass(frozen=True)
class Description:
    """What a `dataset.json` says: the name of each channel's number, and the label values of each name."""

    channels: Mapping[int, str] = field(default_factory=dict)
    labels: Mapping[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> Self:
        inner = folder.name.lower() in ("imagestr", "imagests", "labelstr", "labelsts")
        if not (path := (folder.parent if inner else folder) / "dataset.json").is_file():
            return cls()
        try:
            content = json.loads(path.read_bytes())
            # Another tool's dataset.json may use these keys for other things.
            content = {k: v for k, v in content.items() if isinstance(v, dict)} if isinstance(content, dict) else {}
            channels = content.get("channel_names") or content.get("modality") or {}
            # The Decathlon maps values to names, and nnU-Net names to values.
            pairs = [(v, k) if k.isdigit() else (k, v) for k, v in content.get("labels", {}).items()]
            labels = {str(name): list(map(int, value if isinstance(value, list) else [value])) for name, value in pairs}
            return cls({int(number): str(name) for number, name in channels.items()}, labels)
        except (ValueError, AttributeError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not a Decathlon or nnU-Net description ({error}). Correct it.") from error

    def values(self, task: Task) -> dict[str, list[int]] | None:
        """The label values of each class that it names, or None where the classes have their usual values.

        A class that it leaves out is not drawn, unless it may be there under another name: that is so if it has other
        names too, and numbers the classes that it does name as usual.
        """
        usual = task.usual_labels
        meanings = {name: class_meant(name, usual) for name, each in self.labels.items() if each != [0]}
        values = {known: self.labels[name] for name, known in meanings.items() if known}
        if not all(0 <= value < 2**16 for each in values.values() for value in each):
            return None
        as_usual = all(set(each) <= set(usual[name]) for name, each in values.items())
        if None in meanings.values() and as_usual and not set(task.classes) <= set(values):
            return None
        return values or None


def with_numbered_channels(files: Iterable[Path], named: Named, description: Description, task: Task) -> Named:
    """nnU-Net's `imagesTr/01_0000.nii.gz` is channel 0 of subject 01."""
    matches = {path: NUMBERED.fullmatch(stem(path)) for path in files if _in_images(path, description)}
    labelled = {subject for role, subject in named.values() if role.startswith(LABEL)}
    firsts = {match[1] for match in matches.values() if match and int(match[2]) == 0}
    if not all(match and match[1] in firsts and match[0] not in labelled for match in matches.values()):
        return named
    roles = {number: _channel_meant(name, task) for number, name in description.channels.items()}
    if not any(roles.values()) and (not roles or len(roles) == len(task.channels) == 1):
        roles = dict(enumerate(task.channels))
    numbered = {path: (role, m[1]) for path, m in matches.items() if m and (role := roles.get(int(m[2])))}
    return {path: reading for path, reading in named.items() if path not in matches} | numbered


def _channel_meant(text: str, task: Task) -> str | None:
    """The channel that a `dataset.json` calls `text`. The Decathlon calls a T1 just "MRI"."""
    for name in task.channels:
        unspecific = "|mri?" if kind_of(name) is T1 else ""
        if re.fullmatch(channel_words(name, task.channels) + unspecific, text.strip(), re.IGNORECASE):
            return name
    return None


def _in_images(path: Path, description: Description) -> bool:
    return path.parent.name.lower() in ("imagestr", "imagests") or (bool(description.channels) and not path.parent.name)
