"""Reading a federation file as it was typed."""

from pathlib import Path
from typing import Any

import yaml

from fedpipeline.errors import UsageError
from fedpipeline.federation.settings import FORMAT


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
    if not isinstance(site, dict):
        return site
    paths = {key: site[key] for key in ("path", "start_from") if isinstance(site.get(key), str)}
    return site | {key: (folder / Path(text.replace("\\", "/")).expanduser()).resolve() for key, text in paths.items()}
