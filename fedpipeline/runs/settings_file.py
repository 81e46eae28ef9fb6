"""Reading a federation file as it was typed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize

import yaml

from fedpipeline.errors import UsageError
from fedpipeline.migration import migrated_settings
from fedpipeline.runs.settings import FORMAT, Role, Settings
from fedpipeline.runs.spellings import as_meant
from fedpipeline.tasks import SHIPPED_TASK, TISSUE

MAX_BYTES = 2**20
ADAPTED = "adapted"  # the folder of a run that holds a model for each site
MAX_DEPTH = 12
MAX_VALUES = 50_000  # with each alias counted in full
ESCAPE = re.compile(r'[\\"/ \r\n\0]|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}')  # what may follow a backslash


class _AsTyped(yaml.SafeLoader):
    """Leaves scalars as text, so that a subject `01` or a site `no` keeps its name, and refuses a repeated key."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.depth = self.values = 0
        self.sizes: dict[yaml.Node | None, int] = {}

    @property  # type: ignore[misc]
    def ESCAPE_REPLACEMENTS(self) -> Mapping[str, str]:  # type: ignore[override]
        r"""In double quotes, a backslash that starts no character's code stays, so that "scans\north" is a path."""
        following = self.prefix(9)
        return yaml.SafeLoader.ESCAPE_REPLACEMENTS if ESCAPE.match(following) else {following[0]: f"\\{following[0]}"}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        mark, alias, before = self.peek_event().start_mark, self.check_event(yaml.AliasEvent), self.values
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it is nested more than {MAX_DEPTH} deep", problem_mark=mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.values += self.sizes.get(node, MAX_VALUES) if alias else 1  # an unfinished node would hold itself
        self.sizes.setdefault(node, self.values - before)
        if self.values > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it expands to more than {MAX_VALUES:,} values", problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if key.tag.endswith(":null"):  # a site may be called `null`
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def read_file(path: Path) -> dict[str, Any]:
    """A federation file's content, unchecked but for its format, with its paths made absolute."""
    try:
        with path.open("rb") as file:
            if len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise UsageError(f"{path} is larger than {MAX_BYTES:,} bytes. Check that it is a federation file.")
        content = yaml.load(text, _AsTyped)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Give the path of a federation file.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces, not with tabs." if "'\\t'" in str(error.problem) else "Correct the YAML there."
        raise UsageError(f"{path}, line {line}: {error.problem}. {fix}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} holds a value that does not fit its tag ({error}). Correct the YAML.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds no settings. It needs at least `sites:`, with a `name: folder` under it.")
    if str(content.get("format", FORMAT)) != str(FORMAT):
        raise UsageError(
            f"{path} has format {content['format']}, but this release reads {FORMAT}. Upgrade fedpipeline."
        )
    content = _with_paths(migrated_settings(as_meant(content)), path.parent, "start_from")
    if isinstance(content.get("sites"), dict):
        content["sites"] = {name: _located(site, path.parent) for name, site in content["sites"].items()}
    return content


def _located(site: Any, folder: Path) -> Any:
    site = {"path": site} if isinstance(site, str) else {} if site is None else site
    return _with_paths(site, folder, "path", "start_from") if isinstance(site, dict) else site


def _with_paths(section: dict[str, Any], folder: Path, *keys: str) -> dict[str, Any]:
    texts = {key: section[key] for key in keys if isinstance(section.get(key), str)}
    return section | {
        key: _path_meant(text, folder) for key, text in texts.items() if (key, text) != ("start_from", "shipped")
    }


def _path_meant(text: str, folder: Path) -> Path:
    """macOS may store an accent apart from its letter, and a keyboard types the two as one."""
    spellings = (text, normalize("NFC", text), normalize("NFD", text))
    paths = [(folder / Path(each.replace("\\", "/")).expanduser()).resolve() for each in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def with_inherited(content: dict[str, Any]) -> dict[str, Any]:
    """Fill in what describes the model from the run that the federation starts from."""
    run = content.get("start_from")
    stored = stored_settings(run) if isinstance(run, Path) else {}
    sites = content["sites"].values() if isinstance(content.get("sites"), dict) else ()
    if "shipped" in (run, *(site.get("start_from") for site in sites if isinstance(site, dict))):
        stored = {"task": SHIPPED_TASK.name} | stored
        if "versions" not in content:  # a mean of trained and of random weights would be of no use
            content = {"start_from": "shipped"} | content
    # Labels of three tissues fine-tune the structures. A run's own record, with its `versions`, keeps its task.
    as_tissue = content.get("task", TISSUE.name) == TISSUE.name
    if as_tissue and stored.get("task") == SHIPPED_TASK.name and "versions" not in content:
        content = {key: value for key, value in content.items() if key != "all_csf"} | {"task": SHIPPED_TASK.name}
    return {key: stored[key] for key in Settings.marked(Role.INHERITED) if key in stored} | content


def stored_settings(model: Path) -> dict[str, Any]:
    """The federation file of a run, or of the run that an adapted model lies in. A bare folder of bundles has none."""
    runs = [model, model.parent.parent] if model.parent.name == ADAPTED else [model]
    return next((read_file(file) for run in runs if (file := run / "federation.yaml").is_file()), {})
