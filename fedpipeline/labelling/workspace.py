"""What MONAI Label is given of a site: a flat folder of its scans, and bundles that it may train.

Both are copies, in the site's `.monailabel`, since MONAI Label can delete and overwrite what it serves. Labels and
their record are links, and so are saved in the site's own folder.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from fedpipeline.datasets.cases import Case
from fedpipeline.datasets.cohort import load_record, record_of
from fedpipeline.datasets.grouping import find_cases, served_cases
from fedpipeline.datasets.scan_index import ScanIndex, content_of
from fedpipeline.errors import InputError, UsageError
from fedpipeline.inference.stamps import digest_of_files
from fedpipeline.io.annotations import DRAFT, FINAL, RECORDS, WORKSPACE, identifier, tag_of
from fedpipeline.io.volume import Source, image_suffix, path_of, read_volume, write_volume
from fedpipeline.machine import shipped_bundle
from fedpipeline.runs.settings_file import INHERITED, stored_settings
from fedpipeline.storage import atomically, numbered, write_text
from fedpipeline.tasks import BUNDLES, Task
from fedpipeline.training.bundle import Bundle


@dataclass(frozen=True)
class Workspace:
    site: Path

    @property
    def studies(self) -> Path:
        return self.site / WORKSPACE / "studies"

    def offer_bundles(self, model: Path | None, task: str | None) -> tuple[Path, list[Path]]:
        """A folder that counts as a run, and its bundles, the final one first. Each model has a folder of its own."""
        sources = _bundles_of(model, task)
        parts = [path for root in sources.values() for path in sorted(root.glob("[cm]*/*")) if path.is_file()]
        run = self.site / WORKSPACE / f"run-{digest_of_files(parts)[:8]}"
        for name, root in sources.items():
            if not (copy := run / "bundles" / name).exists():
                draft = copy.with_name(f".{name}")
                shutil.rmtree(draft, ignore_errors=True)
                for path in (path for path in root.glob("*/*") if path.is_file()):  # an installed folder is read-only
                    (draft / path.parent.name).mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, draft / path.parent.name / path.name)
                draft.rename(copy)
        final = Bundle(run / "bundles" / next(iter(sources)))
        described = {key: value for key, value in final.config("train").items() if key in INHERITED}
        stored = stored_settings(model) if model else {}
        described |= {"task": final.task.name, "preset": stored.get("preset", "compact")}
        write_text(run / "federation.yaml", yaml.safe_dump(described))  # for `start_from`
        return run, [run / "bundles" / name for name in sources]

    def offer_scans(self, task: Task, note: Callable[[str], None]) -> int:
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
                self._offer(case, task, copy)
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
        with atomically(kept := folder / f"{channel}{image_suffix(file)}") as draft:
            shutil.copyfile(file, draft)
        index.entries[name] = index.entry_of(kept)
        index.save()

    def _suffix(self, source: Source) -> str:
        """MONAI Label keeps a scan's record only while its suffix stays."""
        own = image_suffix(path_of(source))
        return own if own in (".nii", ".nrrd") else ".nii.gz"

    def _offer(self, case: Case, task: Task, copy: Path) -> None:
        """A name always stands for the same content, so a copy that is there is current."""
        has_draft = case.labelled and not (isinstance(label := case.label(task), Path) and tag_of(label))
        if copy.exists() and not has_draft:
            return
        scan = read_volume(case.scans(task)[0])
        plain = replace(scan, affine=scan.affine_mm, unit="mm", qform=None, codes=(1, 1), note="", stamp="")
        if not copy.exists():
            write_volume(replace(plain, path=copy))
        if has_draft:
            truth = load_record(record_of(case, task), task).truth  # it is checked as for training
            write_volume(replace(plain, voxels=truth, path=self.studies.joinpath(*DRAFT, copy.name)))


def link(path: Path, target: Path) -> None:
    if not path.is_symlink():
        path.symlink_to(target)


def _bundles_of(model: Path | None, task: str | None) -> dict[str, Path]:
    if task not in (None, *BUNDLES):
        raise UsageError(f"The task is '{task}', but must be tissue or stroke.")
    if model is None:
        return {name: shipped_bundle(name) for name in reversed(BUNDLES[task or "tissue"])}
    names = [name for each in BUNDLES for name in reversed(BUNDLES[each]) if task in (None, each)]
    if found := {name: root for name in names if ((root := model / "bundles" / name) / "models/model.pt").is_file()}:
        return found
    if (model / "models/model.pt").is_file() and model.resolve().name in names:
        return {model.resolve().name: model}
    raise UsageError(f"{model} holds no trained {task or ''} model. Give a finished run's folder.".replace("  ", " "))
