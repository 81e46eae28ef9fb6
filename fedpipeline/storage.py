"""Writing files so that a reader sees the old one or the new one, never a part."""

import errno
import glob
import hashlib
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from fedpipeline.errors import DiskFullError, InputError

AnyPath = str | os.PathLike[str]
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # on the disk, in the user's quota, or for a file of this size
DRAFT_PREFIX = f".{'[0-9a-f]' * 8}."  # as a glob pattern
PROBE_BYTES = 2**20
OTHER_DISK = "Scans wait there while they are in use. To use another disk, set TMPDIR to a folder on it."


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same suffix, which replaces `path` if the block succeeds."""
    draft = _draft_of(path)
    with naming_full_disk(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        except RuntimeError:
            require_room_in(draft)  # ITK does not say why it could not write
            raise
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder inside `folder`, for files that are moved into place together.

    What is left in it is removed. Errors name `folder` in its stead.
    """
    stage = _draft_of(folder / "draft")
    try:
        stage.mkdir(parents=True)
        yield stage
    except OSError as error:
        if cause := lack_of_room(error):
            raise full_disk_error(folder, cause) from error
        raise
    except InputError as error:
        raise InputError(str(error).replace(str(stage), str(folder))) from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def together(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder, whose files move to the same places in `folder` only if the block succeeds."""
    with staging(folder) as stage:
        yield stage
        for draft in [path for path in stage.rglob("*") if path.is_file()]:
            (path := folder / draft.relative_to(stage)).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)


def drafts_of(path: Path) -> Iterator[Path]:
    """What killed processes left while they were writing `path`."""
    return path.parent.glob(DRAFT_PREFIX + glob.escape(path.name))


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")


@contextmanager
def naming_full_disk(folder: Path, fix: str = "") -> Iterator[None]:
    """Turn any error that a lack of room caused into a `DiskFullError`, with `fix` added to its advice.

    The disk is taken to be that of `folder`, unless an inner block has named one.
    """
    try:
        yield
    except Exception as error:
        if not (cause := lack_of_room(error)):
            raise
        named = next((each for each in _causes(error) if isinstance(each, DiskFullError)), None)
        raise DiskFullError(f"{named or full_disk_error(folder, cause)} {fix}".strip()) from error


@contextmanager
def using_temporary_disk() -> Iterator[None]:
    """Name the temporary folder's disk, and the way to another, if it is full."""
    try:
        folder = Path(tempfile.gettempdir())
    except FileNotFoundError as error:  # it could not write a byte into any folder that it tried
        raise DiskFullError(
            f"{error.strerror}, because their disk is full or read-only. Free some space there. {OTHER_DISK}"
        ) from error
    with naming_full_disk(folder, OTHER_DISK):
        yield


def lack_of_room(error: BaseException) -> OSError | None:
    """The system's report of a full disk, if that caused `error`. Torch and MONAI wrap it in errors of their own."""
    reports = [each for each in _causes(error) if isinstance(each, OSError) and each.errno in NO_ROOM]
    return reports[-1] if reports else None


def full_disk_error(folder: Path, cause: OSError) -> DiskFullError:
    resolved = folder.resolve()
    disk = next((each for each in (resolved, *resolved.parents) if each.is_mount()), resolved.anchor)
    return DiskFullError(
        f"{folder} cannot be written to, because its disk ({disk}) is full: {cause.strerror}. "
        "Free some space there, and repeat the command."
    )


def require_room_in(draft: Path) -> None:
    """Raise the system's own error if a file that was not written whole cannot grow. This spoils the file."""
    with draft.open("ab") as file:
        file.write(bytes(PROBE_BYTES))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and error not in seen:
        seen.add(error)
        yield error
        error = error.__cause__ or error.__context__


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_private(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read, in a folder that only its owner can enter."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with atomically(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(content)


def digest_of_bytes(content: bytes | memoryview) -> str:
    return digest_of_parts([content])


def digest_of_parts(parts: Iterable[bytes | memoryview]) -> str:
    """The short digest that stamps and marks hold. Only one part need be in memory at a time."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def sha256_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other process or thread of this computer holds the folder. It leaves no file."""
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":  # it cannot lock a folder
        from filelock import FileLock

        with FileLock(folder / ".fedpipeline.lock"):
            yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def choose_run_folder(out: AnyPath | None, name: str, usable: Callable[[Path], bool]) -> Path:
    """`out` or, without one, the first of `runs/name`, `runs/name-2` and so on that is `usable`."""
    return Path(out) if out else next(filter(usable, numbered(Path("runs", name))))


def folder_names(names: Sequence[str], taken: Collection[str] = ()) -> dict[str, str]:
    """A folder name for each name: valid on any system, and distinct from the others and from those `taken`."""
    used, folders = {name.casefold() for name in taken}, {}
    for name in names:
        plain = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.', "_", name[:60]) or "_"
        folders[name] = next(path.name for path in numbered(Path(plain)) if path.name.casefold() not in used)
        used.add(folders[name].casefold())
    return folders


def shortened(name: str, length: int) -> str:
    """A name that fits `length` characters. A longer one is cut, and ends in a digest that keeps it distinct."""
    return name if len(name) <= length else f"{name[: length - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def numbered(path: Path) -> Iterator[Path]:
    """`path`, `path-2`, `path-3` and so on."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in count(2))
