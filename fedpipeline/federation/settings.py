"""The federation file: its keys, their defaults, and how mistakes in it are named."""

from collections.abc import Mapping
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
from fedpipeline.imaging.slices import Plane
from fedpipeline.tissues import VALUES

FORMAT = 1
PRESET_DEFAULTS: dict[str, dict[str, int]] = {
    "compact": {"rounds": 60, "local_epochs": 1, "validate_every": 15},
    "paper": {"rounds": 100, "local_epochs": 10, "validate_every": 1, "patience": 3},
}

AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Names = Annotated[list[str], AS_LIST]
Values = Annotated[list[Annotated[int, Field(ge=0, lt=2**16)]], AS_LIST]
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
    path: Path
    train: Names | None = None
    validation: Names | None = Field(None, alias="validate")
    labels: dict[Literal["background", "csf", "gm", "wm"], Values] = Field(default=dict(VALUES), validate_default=True)

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Self:
        values = [value for each in self.labels.values() for value in each]
        if len(set(values)) < len(values):
            raise ValueError("`labels` gives one value two meanings")
        return self


class Settings(Section):
    format: int = FORMAT
    task: Literal["tissue"] = "tissue"
    preset: Literal["compact", "paper"] = "compact"
    rounds: PositiveInt
    patience: Count = 0
    local_epochs: PositiveInt
    steps: PositiveInt | None = None
    planes: Annotated[list[Plane], AS_LIST, Field(min_length=1)] | None = None
    validate_every: Count
    deadline: PositiveFloat | None = None
    quorum: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    compare: bool = False
    sites: Annotated[dict[str, SiteSettings], Field(min_length=1)]
    versions: dict[str, str] = Field(default_factory=dict)  # a record in run folders, with no effect

    def as_yaml(self) -> str:
        content = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None)


class _AsTyped(yaml.SafeLoader):
    """Leaves scalars as text, so that a subject `01` or a site `no` keeps its name, and refuses a repeated key."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_file(path: Path) -> dict[str, Any]:
    """A federation file's content, unchecked but for its format, with its sites' paths made absolute."""
    try:
        content = yaml.load(path.read_bytes(), _AsTyped)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Give the path of a federation file.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: {error.problem}. Correct the YAML there.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds no settings. It needs at least `sites:`, with a `name: folder` under it.")
    if str(content.get("format", FORMAT)) != str(FORMAT):
        raise UsageError(
            f"{path} has format {content['format']}, but this release reads {FORMAT}. Upgrade fedpipeline."
        )
    if isinstance(content.get("sites"), dict):
        content["sites"] = {name: _located(site, path.parent) for name, site in content["sites"].items()}
    return content


def _located(site: Any, folder: Path) -> Any:
    site = {"path": site} if isinstance(site, str) else site
    if isinstance(site, dict) and isinstance(site.get("path"), str):
        return site | {"path": (folder / Path(site["path"].replace("\\", "/")).expanduser()).resolve()}
    return site


def checked(content: Mapping[str, Any], source: object) -> Settings:
    """Fill in the preset's defaults, and name every mistake, as one of `source`."""
    given = {key: value for key, value in content.items() if value is not None}
    try:
        return Settings.model_validate(
            PRESET_DEFAULTS.get(str(given.get("preset")), PRESET_DEFAULTS["compact"]) | given
        )
    except ValidationError as error:
        raise UsageError("\n".join(f"{source}: {_in_words(problem)}" for problem in error.errors())) from error


def _in_words(problem: Mapping[str, Any]) -> str:
    where = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}" if where else str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return f"`{where}` is missing."
    return f"`{where}` is {problem['input']!r}. {problem['msg']}."
