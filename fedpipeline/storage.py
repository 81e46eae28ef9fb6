"""Writing files so that a reader sees the old one or the new one, never a part."""

import hashlib
import os
import re
import sys
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

AnyPath = str | os.PathLike[str]


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same suffix, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_private(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read, in a folder that only its owner can enter."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with atomically(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(content)


def sha256_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed process was writing."""
    for draft in folder.rglob(f".{'[0-9a-f]' * 8}.*"):
        draft.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other process holds the folder. It leaves no file, and does nothing where folders have no locks."""
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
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
