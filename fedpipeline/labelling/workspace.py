"""What MONAI Label is given of a site: a flat folder of its scans, and bundles that it may train.

Both are copies, in the site's `.monailabel`, since MONAI Label can delete and overwrite what it serves. Labels and
their record are links, and so are saved in the site's own folder.
"""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.annotations import DRAFT, FINAL, RECORDS, WORKSPACE, identifier, tag_of
from fedpipeline.imaging.cases import Case, find_cases
from fedpipeline.imaging.labels import laid_on, read_class_maps
from fedpipeline.imaging.volume import files_of, image_suffix, read_volume, write_volume
from fedpipeline.inference.stamps import digest_of_files
from fedpipeline.machine import shipped_bundle
from fedpipeline.storage import atomically, write_text
from fedpipeline.tasks import BUNDLES, Task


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
        return run, [run / "bundles" / name for name in sources]

    def offer_scans(self, task: Task, note: Callable[[str], None]) -> int:
        """Copy each case's first sequence, and offer a label that it has as a draft. Returns their number."""
        self.keep_uploads()
        cases = [case for case in find_cases(self.site, task) if case.scanned(task)]
        self.studies.joinpath(*DRAFT).mkdir(parents=True, exist_ok=True)
        self.site.joinpath(*FINAL).mkdir(parents=True, exist_ok=True)
        link(self.studies.joinpath(*FINAL), Path("../../..", *FINAL))
        link(self.studies / RECORDS, Path("../..", RECORDS))
        offered = set(self._offered())
        self._list(offered | {self._name(case, task) for case in cases})
        count = 0
        for case in cases:
            try:
                self._offer(case, task)
                count += 1
            except InputError as error:
                note(f"{case.name} is left out: {error}")
        return count

    def keep_uploads(self) -> None:
        """Copy a scan that was added in Slicer to the site's own folder, where its label is."""
        with suppress(FileNotFoundError, ValueError):  # MONAI Label may be writing its record
            record, offered = json.loads((self.site / RECORDS).read_bytes()), set(self._offered())
            for name in {key + each["image"]["ext"] for key, each in record["objects"].items()} - offered:
                if (self.studies / name).is_file() and not (self.site / name).exists():
                    with atomically(self.site / name) as draft:
                        shutil.copyfile(self.studies / name, draft)
                    self._list(offered := offered | {name})

    def _name(self, case: Case, task: Task) -> str:
        """A file that MONAI Label could serve from the site's folder itself keeps its name, and so its record."""
        first = next(iter(case.files.get(next(iter(task.channels)), ())), None)
        if isinstance(first, Path) and first.parent == self.site and first.name.endswith((".nii", ".nii.gz", ".nrrd")):
            return first.name
        return f"{case.name}.nii.gz"

    def _offer(self, case: Case, task: Task) -> None:
        source, copy = case.scans_to_segment(task)[0], self.studies / self._name(case, task)
        draft = self.studies.joinpath(*DRAFT, f"{identifier(copy)}{image_suffix(copy)}")
        fresh = copy.exists() and all(path.stat().st_ctime < copy.stat().st_mtime for path in files_of(source))
        if fresh and (draft.exists() or not case.labelled):
            return
        scan = read_volume(source)
        plain = replace(scan, affine=scan.affine_mm, unit="mm", qform=None, codes=(1, 1), note="", stamp="")
        write_volume(replace(plain, path=copy))
        if case.labelled and not (isinstance(label := case.label(task), Path) and tag_of(label)):
            maps = read_class_maps(label, task.classes, case.values or task.usual_labels)
            write_volume(replace(plain, voxels=laid_on(maps, scan), path=draft))

    def _offered(self) -> list[str]:
        path = self.site / WORKSPACE / "offered.json"
        return list(json.loads(path.read_bytes())) if path.exists() else []

    def _list(self, names: set[str]) -> None:
        write_text(self.site / WORKSPACE / "offered.json", json.dumps(sorted(names)))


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
