"""What MONAI Label is given of a site: a flat folder of its scans, and bundles that it may train.

Both are copies, in the site's `.monailabel`, since MONAI Label can delete and overwrite what it serves. Labels and
their record are links, and so are saved in the site's own folder.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedpipeline.bundle_config import BundleConfig
from fedpipeline.datasets.cases import Case, sequence_of
from fedpipeline.datasets.cohort import load_record, record_of, site_labelling
from fedpipeline.datasets.grouping import find_cases, served_cases
from fedpipeline.datasets.scan_index import ScanIndex, content_of
from fedpipeline.errors import InputError, UsageError
from fedpipeline.inference.stamps import digest_of_files, digest_of_text
from fedpipeline.io.annotations import DRAFT, FINAL, RECORDS, WORKSPACE, identifier, tag_of
from fedpipeline.io.volume import Source, image_suffix, path_of, read_volume, write_volume
from fedpipeline.runs.defaults import checked
from fedpipeline.runs.federation_spec import given_settings
from fedpipeline.runs.settings import Role, Settings
from fedpipeline.runs.settings_file import stored_settings
from fedpipeline.storage import atomically, numbered, write_text
from fedpipeline.tasks import SHIPPED_TASK, TASKS, TISSUE, Task, task_named
from fedpipeline.tasks.labellings import Labelling
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.label_server_training import SITE_LABELS


@dataclass(frozen=True)
class Workspace:
    site: Path

    @property
    def studies(self) -> Path:
        return self.site / WORKSPACE / "studies"

    def offer_bundles(self, model: Path | None, wanted: Mapping[str, Any]) -> tuple[Path, list[Path]]:
        """A folder that counts as a run, and its bundles, the final one first. Each model has a folder of its own.

        `wanted` gives the `task`, `channels` and `classes`, or None for each that the model or the default decides.
        """
        sources = _trained_bundles(model, wanted) if model else _shipped_bundles(wanted)
        parts = [path for each in sources.values() for path in sorted(each.root.glob("[cm]*/*")) if path.is_file()]
        digest = digest_of_files(parts)
        if overrides := next(iter(sources.values())).overrides:
            digest = digest_of_text(digest + json.dumps(overrides))
        run = self.site / WORKSPACE / f"run-{digest[:8]}"
        for name, source in sources.items():
            if not (copy := run / "bundles" / name).exists():
                _copy_bundle(source, copy)
        final, stored = BundleConfig(run / "bundles" / next(iter(sources))), stored_settings(model) if model else {}
        write_text(run / "federation.yaml", yaml.safe_dump(_as_settings(final, stored.get("preset", "compact"))))
        sites = checked(stored, model).sites.values() if stored.get("sites") else ()
        labels = next((site.labels for site in sites if site.path == self.site.resolve()), None)
        write_text(run / SITE_LABELS, json.dumps(site_labelling(self.site, final.task, labels)))
        return run, [run / "bundles" / name for name in sources]

    def labelling_in(self, run: Path) -> Labelling | None:
        """What this site's earlier labels mean, if the federation that trained the offered model said so."""
        labelling: Labelling | None = json.loads((run / SITE_LABELS).read_bytes())
        return labelling

    def offer_scans(self, task: Task, note: Callable[[str], None], labelling: Labelling | None = None) -> int:
        """Copy each case's first sequence, and offer a label that it has as a draft. Returns their number."""
        cases, index = [case for case in find_cases(self.site, task) if case.scanned(task)], ScanIndex(self.site)
        self.site.joinpath(*FINAL).mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self.studies.joinpath(*DRAFT), ignore_errors=True)
        self.studies.joinpath(*DRAFT).mkdir(parents=True)
        link(self.studies.joinpath(*FINAL), Path("../../..", *FINAL))
        link(self.studies / RECORDS, Path("../..", RECORDS))
        labelled = {identifier(path) for path in self.site.joinpath(*FINAL).iterdir()}
        # Of a case's names, one that has a label comes last, and so is kept.
        names = sorted(served_cases(self.site, cases, task).items(), key=lambda each: each[0] in labelled)
        known = {case: name for name, case in names if name in index.entries or name in labelled}
        copies = set()
        for case in cases:
            try:
                source, taken = case.scans_to_segment(task)[0], labelled | index.entries.keys()
                name = known.get(case.name) or next(p.name for p in numbered(Path(case.name)) if p.name not in taken)
                index.entries[name] = index.entry_of(source)
                copies.add(copy := self.studies / f"{name}{self._suffix(source)}")
                self._offer(case, task, copy, labelling)
            except InputError as error:
                note(f"{case.name}: {error}")
        index.save()
        for copy in self.studies.iterdir():
            # MONAI Label forgets a label's segment names when its scan is gone.
            if image_suffix(copy) and copy not in copies and identifier(copy) not in labelled:
                copy.unlink()
        return sum(copy.exists() for copy in copies)

    def keep_upload(self, name: str, file: Path, task: Task) -> None:
        """Copy a scan that was added in Slicer to the site's own folder, where its label will be."""
        index, [channel, *others] = ScanIndex(self.site), task.channels
        if others or not image_suffix(file) or Path(name).name != name:
            raise InputError(f"Put this case's files in {self.site}, and restart `fedpipeline label`.")
        if name in index.entries:
            if index.entries[name]["content"] != content_of(file):
                raise InputError(f"Another scan is called '{name}', and would lose its label. Rename this one.")
            return
        folder = next(path for path in numbered(self.site / "uploads" / name) if not path.exists())
        sequence = sequence_of(Path(f"{name}.nii"), task) if task.stand_ins else channel
        with atomically(kept := folder / f"{sequence}{image_suffix(file)}") as draft:
            shutil.copyfile(file, draft)
        index.entries[name] = index.entry_of(kept)
        index.save()

    def _suffix(self, source: Source) -> str:
        """MONAI Label keeps a scan's record only while its suffix stays."""
        own = image_suffix(path_of(source))
        return own if own in (".nii", ".nrrd") else ".nii.gz"

    def _offer(self, case: Case, task: Task, copy: Path, labelling: Labelling | None) -> None:
        """A name always stands for the same content, so a copy that is there is current."""
        has_draft = case.labelled and not (isinstance(label := case.label(task, labelling), Path) and tag_of(label))
        if copy.exists() and not has_draft:
            return
        scan = read_volume(case.scans(task)[0])
        plain = replace(scan, affine=scan.affine_mm, unit="mm", qform=None, codes=(1, 1), note="", stamp="")
        if not copy.exists():
            write_volume(replace(plain, path=copy))
        if has_draft:
            subject = load_record(record_of(case, task, labelling), task)  # it is checked as for training
            # A group of classes is left out of the draft: under the name of its first class it would be wrong.
            alone = [drawn.channel for key, drawn in subject.drawn.items() if key in task.classes]
            truth = np.where(np.isin(subject.truth, alone), subject.truth, 0)
            if alone:
                write_volume(replace(plain, voxels=truth, path=self.studies.joinpath(*DRAFT, copy.name)))


def link(path: Path, target: Path) -> None:
    if not path.is_symlink():
        path.symlink_to(target)


def _shipped_bundles(wanted: Mapping[str, Any]) -> dict[str, BundleConfig]:
    """The task's own bundles, the final one first. Weights are shipped only for a task's usual channels and classes."""
    given = given_settings(None, wanted)
    if given.get("task", TISSUE.name) == TISSUE.name:
        given["task"] = SHIPPED_TASK.name
    configs = checked(given | {"sites": {"site": {}}}, "settings").bundle_configs()
    sources = {}
    for name, config in reversed(configs.items()):
        shipped = BundleConfig(config.root)
        usual, asked = shipped.config("train"), config.config("train")
        changes = {key: asked[key] for key in asked if key != "epochs" and asked[key] != usual[key]}
        if changes and (config.root / "models/model.pt").exists():
            raise UsageError(
                f"The shipped {name} has other channels or classes. Leave them out, or give --task custom."
            )
        sources[name] = shipped.having(**changes)
    return sources


def _trained_bundles(model: Path, wanted: Mapping[str, Any]) -> dict[str, BundleConfig]:
    """The bundles of a run, the final one first, or the one bundle that `model` is."""
    if wanted.get("channels") or wanted.get("classes"):
        raise UsageError(f"{model} has its own channels and classes. Leave out --channels and --classes.")
    tasks = [task_named(wanted["task"])] if wanted.get("task") else TASKS.values()
    names = [name for task in tasks for name in reversed(task.bundles)]
    if found := {name: root for name in names if ((root := model / "bundles" / name) / "models/model.pt").is_file()}:
        return {name: BundleConfig(root) for name, root in found.items()}
    if (model / "models/model.pt").is_file() and model.resolve().name in names:
        return {model.resolve().name: BundleConfig(model)}
    kind = f"{wanted['task']} model" if wanted.get("task") else "model"
    raise UsageError(f"{model} holds no trained {kind}. Give a finished run's folder.")


def _copy_bundle(source: BundleConfig, copy: Path) -> None:
    """Copy a bundle whole or not at all, with its overrides written into its configs."""
    draft = copy.with_name(f".{copy.name}")
    shutil.rmtree(draft, ignore_errors=True)
    for path in (path for path in source.root.glob("*/*") if path.is_file()):  # an installed folder is read-only
        (draft / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, draft / path.parent.name / path.name)
    if source.overrides:
        Bundle(source.root, source.overrides).write_configs(draft)
    draft.rename(copy)


def _as_settings(final: BundleConfig, preset: str) -> dict[str, Any]:
    """What a run that starts from this bundle inherits."""
    task = final.task
    described = final.config("train") | {"quantitative": list(task.quantitative), "task": task.name, "preset": preset}
    inherited = [name for name in Settings.marked(Role.INHERITED) if Settings.applies(name, task)]
    return {name: described[name] for name in inherited if name in described}
