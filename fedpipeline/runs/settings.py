"""A federation's settings: their keys, their defaults, and how mistakes in them are named."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from fedpipeline.errors import UsageError
from fedpipeline.preprocessing.slices import Plane
from fedpipeline.tasks import FINE_TUNING_RATE, RULE, TISSUES, TaskName

FORMAT = 1
TISSUE_DEFAULTS = {"strategy": "fedavg", "validate_every": 15, "rounds": 60, "local_epochs": 1}
STROKE_CHANNELS, STROKE_CLASSES = ["dwi", "tmax", "ttp"], ["penumbra", "core"]
STROKE_DEFAULTS = {
    "strategy": "matched",
    "channels": STROKE_CHANNELS,
    "classes": STROKE_CLASSES,
    "discriminators": "local",
    "batch_norm": False,
    "transposed": False,
}
DEFAULTS: dict[tuple[str, str], Mapping[str, Any]] = {
    ("tissue", "compact"): TISSUE_DEFAULTS,
    ("tissue", "paper"): TISSUE_DEFAULTS | {"rounds": 100, "local_epochs": 10, "validate_every": 1, "patience": 3},
    ("stroke", "compact"): STROKE_DEFAULTS
    | {"rounds": 60, "local_epochs": 1, "first_epochs": 3, "validate_every": 15, "matching": "fixed"},
    ("stroke", "paper"): STROKE_DEFAULTS
    | {"rounds": 20, "local_epochs": 200, "first_epochs": 230, "validate_every": 1, "matching": "growing"},
}
STROKE_ONLY = ("rule", "matching", "discriminators", "batch_norm", "transposed")
FINE_TUNING = {"rounds": 10, "validate_every": 5, "rate": FINE_TUNING_RATE}
ROBUST = ("median", "trimmed_mean")
MOST_MISTAKES = 50  # that one message lists
MAX_CLASS_TEXT = 60  # characters; a mask's header names its classes

AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Names = Annotated[list[str], AS_LIST]
Values = Annotated[list[Annotated[int, Field(ge=0, lt=2**16)]], AS_LIST]
# These reach bundle configs, where text that starts with $, @ or % would be run.
Word = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
Pattern = Annotated[str, Field(pattern=r"^[^$@%]*[^$@%./]$")]
BY_NAME = BeforeValidator(
    lambda v: dict.fromkeys(map(str, [v] if isinstance(v, str) else v)) if isinstance(v, str | list) else v
)
Start = Literal["shipped"] | Path
Count = Annotated[int, Field(ge=0)]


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
    labels: dict[str, Values] | None = None
    start_from: Start | None = None

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Self:
        values = [value for each in (self.labels or {}).values() for value in each]
        if len(set(values)) < len(values):
            raise ValueError("`labels` gives one value two meanings")
        return self


class Settings(Section):
    format: int = FORMAT
    task: TaskName = "tissue"
    preset: Literal["compact", "paper"] = "compact"
    channels: Annotated[dict[Word, Pattern | None], BY_NAME, Field(min_length=1)] | None = None
    label: Pattern | dict[Word, Pattern] | None = None
    classes: Annotated[list[Word], AS_LIST, Field(min_length=1)] | None = None
    rule: str | None = None
    start_from: Start | None = None
    rate: PositiveFloat = 1.0
    strategy: Literal["fedavg", "fedprox", "matched", "fedma", "median", "trimmed_mean"]
    secure_aggregation: bool = False
    weighted: bool
    proximal: PositiveFloat | None = None
    trim: Annotated[float, Field(gt=0, lt=0.5)] | None = None
    matching: Literal["fixed", "growing"] | None = None
    discriminators: Literal["none", "shared", "local"] | None = None
    batch_norm: bool | None = None
    transposed: bool | None = None
    rounds: PositiveInt
    patience: Count = 0
    adapt_rounds: Annotated[int, Field(ge=0, le=10**6)] | None = None
    local_epochs: PositiveInt
    first_epochs: PositiveInt
    steps: PositiveInt | None = None
    planes: Annotated[list[Plane], AS_LIST, Field(min_length=1)] | None = None
    validate_every: Count
    deadline: PositiveFloat | None = None
    quorum: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    compare: bool = False
    sites: Annotated[dict[str, SiteSettings], Field(min_length=1)]
    versions: dict[str, str] = Field(default_factory=dict)  # a record in run folders, with no effect

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if problem := next(self._misfits(), None):
            raise ValueError(problem)
        return self

    def _misfits(self) -> Iterator[str]:
        classes, channels = self.classes or list(TISSUES), list(self.channels or ["t1"])
        if self.task == "tissue":
            yield from (f"`{key}` is for `task: stroke` only." for key in STROKE_ONLY if getattr(self, key) is not None)
            if self.strategy in ("matched", "fedma"):
                yield f"`{self.strategy}` is for `task: stroke` only. Use fedavg or fedprox."
            if len(channels) > 1 or classes != [name for name in TISSUES if name in classes]:
                yield "`task: tissue` reads one channel and labels csf, gm, wm, in that order. Try `task: stroke`."
        if len(set(classes)) < len(classes) or "background" in classes or len(",".join(classes)) > MAX_CLASS_TEXT:
            yield f"`classes` must differ, omit the background, and total at most {MAX_CLASS_TEXT} characters."
        if any(name.startswith("label") for name in channels):
            yield "a channel's name cannot start with 'label'. Give the label's pattern as `label`."
        if isinstance(self.label, dict) and set(self.label) != set(classes):
            yield f"`label` must be one pattern, or one for each of {classes}."
        if self.rule and not ((match := RULE.fullmatch(self.rule)) and match[1] in channels):
            yield f"`rule` is '{self.rule}', but must compare one of {channels} with a number, as in 'tmax > 6'."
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
        known = ["background", *(TISSUES if self.task == "tissue" else classes)]
        for name, site in self.sites.items():
            yield from (
                f"sites.{name}: `labels` names '{k}', which is none of {known}."
                for k in site.labels or ()
                if k not in known
            )

    @property
    def least_sites(self) -> int | None:
        """The quorum, where it is not the round loop's own default."""
        if self.quorum is None and self.deadline and self.strategy in ROBUST:
            return max(len(self.sites) // 2 + 1, 3)
        return self.quorum

    @property
    def rounds_to_adapt(self) -> int:
        """For a whole federation. Adapting was measured for `compact` tissue only, so only that has it by default."""
        usual = (self.task, self.preset) == ("tissue", "compact") and len(self.sites) > 1
        return self.rounds // 4 * usual if self.adapt_rounds is None else self.adapt_rounds

    def require_enough_sites(self) -> None:
        """For a whole federation. A site's own settings list that site alone."""
        if self.strategy in ROBUST and min(len(self.sites), self.quorum or 3) < 3:
            raise UsageError(f"`{self.strategy}` needs three sites in each round to outvote one. Use fedavg.")

    def as_yaml(self) -> str:
        content = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None)


def checked(content: Mapping[str, Any], source: object) -> Settings:
    """Fill in the preset's defaults, and name every mistake, as one of `source`."""
    given = {key: value for key, value in content.items() if value is not None}
    if str(given.get("secure_aggregation")).lower() in ("true", "yes", "on", "1") and given.get("task") == "stroke":
        given = given if "strategy" in given else {"strategy": "fedavg", "weighted": False} | given  # no matching
    given = {
        **DEFAULTS.get((str(given.get("task", "tissue")), str(given.get("preset", "compact"))), TISSUE_DEFAULTS),
        **(FINE_TUNING if "start_from" in given else {}),
        **given,
    }
    given.setdefault("first_epochs", given["local_epochs"])
    given.setdefault("weighted", given["strategy"] in ("fedavg", "fedprox"))
    if given["strategy"] == "fedprox":
        given.setdefault("proximal", 0.01)
    if given["strategy"] == "trimmed_mean":
        given.setdefault("trim", 0.2)
    if given.get("task") == "stroke" and isinstance(channels := given.get("channels"), list | dict):
        given.setdefault("rule", next((f"{name} > 6" for name in channels if str(name).lower() == "tmax"), None))
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        raise UsageError(
            "\n".join(f"{source}: {_in_words(problem)}" for problem in error.errors()[:MOST_MISTAKES])
        ) from error


def _in_words(problem: Mapping[str, Any]) -> str:
    where = ".".join(
        str(part) for part in problem["loc"] if part != "[key]" and not re.match(r"constrained-|\w+[-\w]*\[", str(part))
    )
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}" if where else str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return f"`{where}` is missing."
    return f"`{where}` is {reprlib.repr(problem['input'])}. {problem['msg']}."
