"""A federation's settings: their keys, where each one goes, and which of them conflict."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fedpipeline.bundle_config import BundleConfig
from fedpipeline.errors import UsageError
from fedpipeline.preprocessing.slices import Plane
from fedpipeline.tasks import DEFAULT_TASK, TASKS, Task
from fedpipeline.tasks.classes import MAX_CLASSES
from fedpipeline.tasks.labellings import BACKGROUND, OTHER, members_of
from fedpipeline.tasks.task import RULE

FORMAT = 1
ROBUST = ("median", "trimmed_mean")


class Role(Enum):
    """Marks on a setting's field. They are the only place that says where a setting goes."""

    BUNDLES = auto()  # it replaces the top-level key of its name in the bundles' configs
    SITES = auto()  # a server sends it to its sites; only numbers, names and choices from fixed lists may be
    AGREED = auto()  # a site's kit must give the same as the server's
    INHERITED = auto()  # it describes the model, so a run takes it from the one in `start_from`
    MAY_CHANGE = auto()  # a run may resume with another value
    SOME_TASKS = auto()  # it applies only to the tasks that list it, under `own_settings` or `planned`


BUNDLES, SITES, AGREED, INHERITED, MAY_CHANGE, SOME_TASKS = Role

AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Names = Annotated[list[str], AS_LIST]
Values = Annotated[list[Annotated[int, Field(ge=0, lt=2**16)]], AS_LIST]
# These reach bundle configs, where text that starts with $, @ or % would be run.
Word = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
Words = Annotated[list[Word], AS_LIST]
Pattern = Annotated[str, Field(pattern=r"^[^$@%]*[^$@%./]$")]
BY_NAME = BeforeValidator(
    lambda v: dict.fromkeys(map(str, [v] if isinstance(v, str) else v)) if isinstance(v, str | list | tuple) else v
)
Channels = Annotated[dict[Word, Pattern | None], BY_NAME, Field(min_length=1)]
Start = Literal["shipped"] | Path
Count = Annotated[int, Field(ge=0)]
THREE = Field(min_length=3, max_length=3)
VoxelSize = Annotated[list[Annotated[float, Field(ge=0.05, le=20)]], THREE]
Extents = Annotated[list[Annotated[list[PositiveFloat], THREE]], Field(min_length=2, max_length=2)]
Planes = Annotated[list[Plane], AS_LIST, Field(min_length=1)]
Patch = Annotated[int, Field(ge=16, le=512, multiple_of=8)]
Placement = Literal["none", "shared", "local"]


class _WithCodes(yaml.SafeDumper):
    r"""Writes a tab in a name by its code, since a federation file reads "\t" as a part of a Windows path."""

    ESCAPE_REPLACEMENTS = {'"': '"', "\\": "\\"}  # type: ignore[misc]  # noqa: RUF012


class Section(BaseModel):
    """Refuses a key that it does not know, and suggests the one that was meant."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            raise ValueError("expected settings of the form `key: value`")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                near = get_close_matches(str(key).lower(), known, n=1)
                hint = f"Did you mean '{near[0]}'?" if near else f"The settings are {', '.join(known)}."
                raise ValueError(f"unknown setting '{key}'. {hint}")
        return {key: value for key, value in given.items() if value is not None}


class SiteSettings(Section):
    path: Path | None = None  # over a network, the site may give it
    train: Names | None = None
    validation: Names | None = Field(None, alias="validate")
    labels: dict[str, Values | Literal["other"]] | None = None
    start_from: Start | None = None

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Self:
        meanings: dict[int, str] = {}
        for key, values in (self.labels or {}).items():
            if isinstance(values, str) and key != BACKGROUND:
                raise ValueError(f"`labels` has `{key}: {OTHER}`, but only the background can take all other values")
            for value in () if isinstance(values, str) else values:
                if (earlier := meanings.setdefault(value, key)) != key:
                    raise ValueError(
                        f"`labels` gives one value two meanings: {value} is both {earlier} and {key}. "
                        f"If they are drawn as one, write `{earlier} + {key}: {value}`"
                    )
        if meanings.get(0, BACKGROUND) != BACKGROUND and BACKGROUND not in meanings.values():
            raise ValueError(
                f"`labels` gives {meanings[0]} the background's value, 0. Leave out a class that is not drawn"
            )
        names = [name for key in self.labels or () for name in members_of(key)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"`labels` names {twice[0]} twice. A class is drawn by itself or in one group")
        return self


class Settings(Section):
    """A setting that its task has under `planned` is None until the data have been seen."""

    format: int = FORMAT
    task: Annotated[str, AGREED, INHERITED] = DEFAULT_TASK.name
    preset: Annotated[Literal["compact", "paper"], AGREED, INHERITED] = "compact"
    channels: Annotated[Channels | None, BUNDLES, AGREED, INHERITED] = None
    quantitative: Annotated[Words | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    label: Annotated[Pattern | dict[Word, Pattern] | None, BUNDLES, INHERITED] = None
    classes: Annotated[Annotated[Words, Field(min_length=1)] | None, BUNDLES, AGREED, INHERITED] = None
    rule: Annotated[str | None, BUNDLES, INHERITED, SOME_TASKS] = None
    start_from: Start | None = None
    rate: Annotated[PositiveFloat, SITES] = 1.0
    strategy: Annotated[Literal["fedavg", "fedprox", "matched", "fedma", "median", "trimmed_mean"], SITES]
    secure_aggregation: Annotated[bool, AGREED] = False
    weighted: Annotated[bool, SITES]
    proximal: Annotated[PositiveFloat | None, SITES] = None
    trim: Annotated[Annotated[float, Field(gt=0, lt=0.5)] | None, SITES] = None
    matching: Annotated[Literal["fixed", "growing"] | None, SITES, SOME_TASKS] = None
    discriminators: Annotated[Placement | None, BUNDLES, SITES, SOME_TASKS] = None
    batch_norm: Annotated[bool | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    transposed: Annotated[bool | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    rounds: Annotated[PositiveInt | None, SITES] = None
    patience: Annotated[Count, SITES] = 0
    adapt_rounds: Annotated[Annotated[int, Field(ge=0, le=10**6)] | None, MAY_CHANGE] = None
    local_epochs: Annotated[PositiveInt, SITES]
    first_epochs: Annotated[PositiveInt, SITES]
    steps: Annotated[PositiveInt | None, BUNDLES, SITES] = None
    planes: Annotated[Planes | None, BUNDLES, SITES, INHERITED] = None
    voxel_size: Annotated[VoxelSize | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    remove_skull: Annotated[bool | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    patch: Annotated[Patch | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    batch_size: Annotated[Annotated[int, Field(ge=2, le=256)] | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    one_sided: Annotated[Words | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    sided: Annotated[bool | None, BUNDLES, SITES, INHERITED, SOME_TASKS] = None
    all_csf: Annotated[bool | None, BUNDLES, SITES, INHERITED, MAY_CHANGE, SOME_TASKS] = None
    field_of_view: Annotated[Extents | None, BUNDLES, SITES, SOME_TASKS] = None
    least_ml: Annotated[dict[Word, NonNegativeFloat] | None, BUNDLES, SITES, SOME_TASKS] = None
    validate_every: Annotated[Count, SITES]
    deadline: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    quorum: Annotated[PositiveInt | None, MAY_CHANGE] = None
    seed: Annotated[int, Field(ge=0, lt=2**63), SITES] = 0
    compare: Annotated[bool, SITES] = False
    sites: Annotated[dict[str, SiteSettings], Field(min_length=1)]
    versions: Annotated[dict[str, str], MAY_CHANGE] = Field(default_factory=dict)  # a record in run folders

    @classmethod
    def marked(cls, role: Role) -> list[str]:
        """The names of the settings that have this role."""
        return [name for name, field in cls.model_fields.items() if role in field.metadata]

    @classmethod
    def applies(cls, name: str, task: Task) -> bool:
        """Whether a task has any use for this setting."""
        return SOME_TASKS not in cls.model_fields[name].metadata or name in (*task.own_settings, *task.planned)

    def those(self, role: Role) -> dict[str, Any]:
        """The settings that have this role and a value, as JSON holds them."""
        return self.model_dump(mode="json", include=set(self.marked(role)), exclude_none=True)

    def bundle_configs(self) -> dict[str, BundleConfig]:
        """The task's bundles in training order, with the settings in place of their own."""
        task = TASKS[self.task]
        chosen = {"task_name": task.name, "rule": self.rule} | self.those(BUNDLES)
        if self.rounds:
            chosen["epochs"] = self.first_epochs + (self.rounds - 1) * self.local_epochs
        return {name: BundleConfig.shipped(name, self.preset, task.name).having(**chosen) for name in task.bundles}

    def model_task(self) -> Task:
        """The task, with these channels, classes and geometry."""
        return list(self.bundle_configs().values())[-1].task

    @property
    def unplanned(self) -> list[str]:
        """The settings that are still to follow from the data."""
        return [name for name in TASKS[self.task].planned if getattr(self, name) is None]

    def with_plan(self, plan: Mapping[str, Any]) -> Self:
        """The same with the `unplanned` settings taken from `plan`."""
        return self.model_copy(update={name: plan[name] for name in self.unplanned})

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if problem := next(self._task_conflicts(), None) or next(self._strategy_conflicts(), None):
            raise ValueError(problem)
        return self

    def _task_conflicts(self) -> Iterator[str]:
        task = TASKS[self.task]
        classes, channels = list(self.classes or task.classes), list(self.channels or task.channels)
        for name in (name for name, value in self if value is not None and not self.applies(name, task)):
            yield f"`{name}` is for {_tasks_with(name)} only."
        if self.preset not in task.presets:
            yield f"`task: {task.name}` has no `{self.preset}` preset. Leave out `preset`."
        if self.strategy in ("matched", "fedma") and not self.applies("matching", task):
            yield f"`{self.strategy}` is for {_tasks_with('matching')} only. Use fedavg or fedprox."
        if not has_room_for(task, channels, classes):
            yield (
                f"`task: {task.name}` reads one channel and labels {', '.join(task.classes)}, in that order. "
                "Try `task: custom`."
            )
        if not classes:
            yield f"`task: {task.name}` needs `classes`: the names of what the labels mark as 1, 2 and so on."
        if len(classes) > MAX_CLASSES:
            yield f"`classes` lists {len(classes)}, but a mask holds at most {MAX_CLASSES}."
        if len(lowered := {name.lower() for name in classes}) < len(classes) or BACKGROUND in lowered:
            yield "`classes` must differ, in more than capitals, and omit the background."
        if any(name.startswith("label") for name in channels):
            yield "a channel's name cannot start with 'label'. Give the label's pattern as `label`."
        if isinstance(self.label, dict) and set(self.label) != set(classes) & set(
            self.label if task.tissues else classes
        ):
            yield f"`label` must be one pattern, or one for each of {classes}."
        if self.rule and not ((match := RULE.fullmatch(self.rule)) and match[1] in channels):
            yield f"`rule` is '{self.rule}', but must compare one of {channels} with a number, as in 'tmax > 6'."
        for key, known in (("quantitative", channels), ("one_sided", classes), ("least_ml", classes)):
            for name in (name for name in getattr(self, key) or () if name not in known):
                yield f"`{key}` names '{name}', which is none of {known}."
        known = [BACKGROUND, *([each.name for each in (*task.tissue_classes, *task.fixed_classes)] or classes)]
        for site, entry in self.sites.items():
            for name in (name for key in entry.labels or () for name in members_of(key) if name not in known):
                yield f"sites.{site}: `labels` names '{name}', which is none of {known}."

    def _strategy_conflicts(self) -> Iterator[str]:
        if self.patience and self.strategy == "fedma":
            yield "`fedma` has no whole model until its last layer, so it cannot stop early. Leave out `patience`."
        if self.proximal and self.strategy != "fedprox":
            yield "`proximal` is for `strategy: fedprox` only."
        if self.trim and self.strategy != "trimmed_mean":
            yield "`trim` is for `strategy: trimmed_mean` only."
        if self.strategy in ROBUST and self.weighted:
            yield f"`{self.strategy}` gives each site one vote, so it cannot be `weighted`."
        if self.secure_aggregation and self.strategy not in ("fedavg", "fedprox"):
            yield (
                f"`{self.strategy}` must compare the sites' weights, but under `secure_aggregation` the server can "
                "only average them. Use fedavg or fedprox."
            )
        if self.secure_aggregation and self.preset == "paper":
            yield "under `secure_aggregation`, a `paper` model would take about 1 GB a message. Use `preset: compact`."

    @property
    def most_rounds(self) -> int:
        """`rounds`, once it is planned."""
        assert self.rounds
        return self.rounds

    @property
    def least_sites(self) -> int | None:
        """The quorum, where it is not the round loop's own default."""
        if self.quorum is None and self.deadline and self.strategy in ROBUST:
            return max(len(self.sites) // 2 + 1, 3)
        return self.quorum

    @property
    def rounds_to_adapt(self) -> int:
        """The rounds in which each site of a whole federation adapts the model to its own scans."""
        if self.adapt_rounds is not None:
            return self.adapt_rounds
        adapts = self.preset in TASKS[self.task].adapting_presets and len(self.sites) > 1
        return self.most_rounds // 4 if adapts else 0

    def require_enough_sites(self) -> None:
        """Refuse a whole federation that is too small for its strategy. A site's own settings list that site alone."""
        if self.strategy in ROBUST and min(len(self.sites), self.quorum or 3) < 3:
            raise UsageError(f"`{self.strategy}` needs three sites in each round to outvote one. Use fedavg.")

    def as_yaml(self) -> str:
        content = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return yaml.dump(content, Dumper=_WithCodes, sort_keys=False, allow_unicode=True, default_flow_style=None)


def has_room_for(task: Task, channels: list[str], classes: list[str]) -> bool:
    """Whether a task can read these channels and label these classes. One with fixed classes can only drop some."""
    in_order = [each.name for each in task.fixed_classes if each.name in classes]
    return not task.fixed_classes or (len(channels) == len(task.channels) and classes == in_order)


def _tasks_with(setting: str) -> str:
    return " or ".join(f"`task: {task.name}`" for task in TASKS.values() if Settings.applies(setting, task))
