"""The files that a run writes into its folder. All others there are the user's."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fedpipeline.runs.settings_file import ADAPTED
from fedpipeline.storage import DRAFT_PREFIX, drafts_of, folder_names
from fedpipeline.training.bundle import CONFIGS

ARMS = ("federated", "adapted", "alone", "pooled")
NETWORK_FILES = ("run.txt", "collected.json", "unheard")  # among the checkpoints of a server or a site
BUNDLE_FILES = (
    *(f"configs/{name}.json" for name in (*CONFIGS, "metadata")),
    "configs/logging.conf",
    "docs/README.md",
    "models/model.pt",
    "models/model.onnx",
)


def model_files(run: Path, bundles: Iterable[str], adapted_to: Iterable[str]) -> list[Path]:
    """The files of the shared model, and of those that are adapted to these sites, whether they exist or not."""
    models = [run, *(run / ADAPTED / folder for folder in folder_names(list(adapted_to)).values())]
    return [model / "bundles" / name / file for name in bundles for model in models for file in BUNDLE_FILES]


def checkpoint_files(checkpoints: Path) -> list[Path]:
    """The server's checkpoints, whether they exist or not, and those that the sites have stored or begun to."""
    files = [checkpoints / f"{arm}.pt" for arm in ARMS]
    for path in (path for arm in ARMS for path in checkpoints.glob(f"{arm}/site-*/*.pt")):
        name = path.name[len(".01234567.") :] if path.match(f"{DRAFT_PREFIX}*") else path.name
        if re.fullmatch(r"site-\d+/(0|[1-9]\d*)\.pt", f"{path.parent.name}/{name}"):
            files.append(path.with_name(name))
    return files


def remove_drafts(files: Iterable[Path]) -> None:
    """Clear away what a killed process left while it was writing these files."""
    for draft in [draft for file in files for draft in drafts_of(file)]:
        draft.unlink()


def remove_files(files: Iterable[Path], run: Path) -> None:
    """Remove these files, and those of the run's folders that this leaves empty."""
    for file in filter(Path.is_file, files):
        file.unlink()
        with suppress(OSError):  # the folder holds something else
            for folder in _folders_between(file, run):
                folder.rmdir()


def _folders_between(file: Path, run: Path) -> Iterator[Path]:
    return (run / folder for folder in file.relative_to(run).parents[:-1])
