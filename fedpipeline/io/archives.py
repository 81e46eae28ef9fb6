"""The files in a zip. They are read where they are, so no member's name ever decides where something is written."""

import errno
import io
import os
import re
import zlib
from functools import lru_cache
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from fedpipeline.errors import InputError

GIB = 2**30
MOST_MEMBERS = 200_000
MOST_BYTES = 32 * GIB  # of all members, unpacked
MOST_MEMBER_BYTES = 2 * GIB
MOST_COMPRESSION = 200  # scans shrink to about a third; this holds for zips that unpack to more than `SMALL_BYTES`
SMALL_BYTES = GIB // 4
ENCRYPTED = 0x1  # among a member's flags
ZIP_FAILURES = (BadZipFile, zlib.error, EOFError, NotImplementedError, KeyError, UnicodeDecodeError)


class ZippedFile(Path):
    """A member of a zip, shown as `export.zip/DICOM/IM1`. It opens as a file does, and has its archive's status."""

    def __init__(self, archive: Path, member: str) -> None:
        super().__init__(archive, *(part for part in re.split(r"[/\\:]", member) if part != ".."))
        self.archive, self.member = archive, member

    def with_segments(self, *segments: str | os.PathLike[str]) -> Any:
        return Path(*segments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.archive, self.member)

    def open(self, *_: Any, **__: Any) -> IO[bytes]:  # type: ignore[override]
        return io.BytesIO(self.start(self.size))

    def start(self, length: int) -> bytes:
        """The first bytes. No more than these are unpacked, whatever the archive holds."""
        try:
            with _opened(self.archive).open(self.member) as file:
                return file.read(length)
        except ZIP_FAILURES as error:
            raise OSError(errno.EIO, f"its zip is damaged: {error}", str(self)) from error

    @property
    def size(self) -> int:
        return _opened(self.archive).getinfo(self.member).file_size

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self.archive.stat(follow_symlinks=follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self.archive.is_file(follow_symlinks=follow_symlinks)


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and not isinstance(path, ZippedFile)


def members_of(archive: Path) -> list[ZippedFile]:
    """The files in a zip, but for hidden ones. An `InputError` says why it is not read."""
    try:
        members = [each for each in _opened(archive).infolist() if not each.is_dir()]
    except (OSError, *ZIP_FAILURES) as error:
        raise InputError(f"it cannot be read as a zip ({error}). It may be cut off: copy it again.") from error
    sizes = [each.file_size for each in members]
    most_bytes = min(MOST_BYTES, max(SMALL_BYTES, MOST_COMPRESSION * archive.stat().st_size))
    if len(members) > MOST_MEMBERS or sum(sizes) > most_bytes or max(sizes, default=0) > MOST_MEMBER_BYTES:
        raise InputError(
            f"it claims {len(members):,} files and {sum(sizes) / GIB:.1f} GiB. The limits for a zip are "
            f"{MOST_MEMBERS:,} files, {MOST_MEMBER_BYTES // GIB} GiB in one, and in all {MOST_BYTES // GIB} GiB or "
            f"{MOST_COMPRESSION} times its own size. Unpack it, if you trust it."
        )
    if any(each.flag_bits & ENCRYPTED for each in members):
        raise InputError("it needs a password. Unpack it.")
    # The standard library unpacks the other methods without a bound on the memory that one read takes.
    if any(each.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for each in members):
        raise InputError("it is compressed by another method than Deflate. Unpack it.")
    files = (ZippedFile(archive, name) for name in sorted({each.filename for each in members}))
    depth = len(archive.parts)
    return [file for file in files if not any(part.startswith((".", "__MACOSX")) for part in file.parts[depth:])]


def is_unpacked(archive: Path, members: list[ZippedFile]) -> bool:
    """Whether all members also lie beside the zip, or in a folder of its name."""

    def lies_in(folder: Path, member: ZippedFile) -> bool:
        copy = folder / member.relative_to(archive)
        return copy.is_file() and copy.stat().st_size == member.size and copy.read_bytes() == member.read_bytes()

    folders = archive.parent, archive.with_suffix("")
    return bool(members) and any(all(lies_in(folder, member) for member in members) for folder in folders)


def first_bytes(path: Path, length: int) -> bytes:
    if isinstance(path, ZippedFile):
        return path.start(length)
    with path.open("rb") as file:
        return file.read(length)


def folder_of(path: Path) -> Path:
    """The folder that a file counts as lying in. A zip is one folder, since those inside it often name the patient."""
    return path.archive.with_suffix("") if isinstance(path, ZippedFile) else path.parent


def _opened(archive: Path) -> ZipFile:
    status = archive.stat()
    return _kept_open(archive, status.st_ino, status.st_ctime_ns, status.st_size, os.getpid())


@lru_cache(maxsize=4)
def _kept_open(archive: Path, *version: int) -> ZipFile:
    """Opening a zip reads its whole table of contents, which must not happen again for each member."""
    return ZipFile(archive)
