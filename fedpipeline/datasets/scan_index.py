"""Which scan each of MONAI Label's names stands for. A label follows its scan's content, whatever is renamed."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from fedpipeline.errors import InputError
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.volume import Source, files_of, path_of
from fedpipeline.storage import sha256_of, write_text

FORMAT = 1


class ScanIndex:
    """A site's `labels/scans.json`."""

    def __init__(self, site: Path) -> None:
        self.site, self.path = site, site / "labels/scans.json"
        self.entries: dict[str, dict[str, str]] = {}
        if self.path.is_file():
            try:
                self.entries = dict(json.loads(self.path.read_bytes())["scans"])
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{self.path} is damaged, so labels cannot find their scans. Restore it.") from error

    def entry_of(self, source: Source) -> dict[str, str]:
        return {"file": path_of(source).relative_to(self.site).as_posix(), "content": content_of(source)}

    def owners(self, scans: Iterable[tuple[str, Source]]) -> dict[str, str]:
        """The case of each registered name, given each case's name and scan. Copies are told apart by their paths."""
        cases: dict[str, dict[str, str]] = {}
        for case, source in scans if self.entries else ():
            entry = self.entry_of(source)
            cases.setdefault(entry["content"], {})[entry["file"]] = case
        owners = {}
        for name, entry in self.entries.items():
            alike = cases.get(entry["content"], {})
            if owner := alike.get(entry["file"]) or (len(alike) == 1 and next(iter(alike.values()))):
                owners[name] = owner
        return owners

    def save(self) -> None:
        write_text(self.path, json.dumps({"format": FORMAT, "scans": self.entries}, indent=1))


def content_of(source: Source) -> str:
    if isinstance(source, Series):
        parts = [repr((frame.uid, frame.number, frame.position)) for frame in source.frames]
    else:
        parts = [_of_file(path, path.stat().st_ino, path.stat().st_ctime_ns) for path in files_of(source)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


@lru_cache(maxsize=10_000)
def _of_file(path: Path, *version: int) -> str:
    return sha256_of(path).hex()
