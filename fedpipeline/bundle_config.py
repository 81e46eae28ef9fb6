"""A bundle's configs as plain data, which can be read without importing MONAI."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fedpipeline.machine import shipped_bundle
from fedpipeline.migration import stored_task
from fedpipeline.tasks import DEFAULT_TASK, Task
from fedpipeline.tasks.builtin import stored_fields


@dataclass(frozen=True)
class BundleConfig:
    """`overrides` replace top-level keys of the configs under `root`."""

    root: Path
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def shipped(cls, name: str, preset: str, task: str = DEFAULT_TASK.name) -> Self:
        """A bundle of the package, under the config that is named after the preset or else after the task, if any."""
        root = shipped_bundle(name)
        files = [root / f"configs/{each}.json" for each in (preset, task)]
        return cls(root, next((json.loads(file.read_bytes()) for file in files if file.is_file()), {}))

    def having(self, **overrides: Any) -> Self:
        return replace(self, overrides={**self.overrides, **overrides})

    def widened(self, widths: Sequence[int] | None) -> Self:
        return self.having(sizes=self.config("train")["sizes"] | {"widths": list(widths)}) if widths else self

    def config(self, name: str) -> dict[str, Any]:
        stored = json.loads((self.root / f"configs/{name}.json").read_bytes())
        return {key: self.overrides.get(key, value) for key, value in stored.items()}

    @property
    def task(self) -> Task:
        return task_of(self.config("train"))


def task_of(config: Mapping[str, Any]) -> Task:
    """The task that the top-level keys of a bundle's config describe."""
    return stored_task(config["task_name"], **stored_fields(config))
