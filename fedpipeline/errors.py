"""The errors that a user can act on. Commands show them without a traceback."""

from collections.abc import Callable, Iterable
from errno import ENOSPC


class InputError(Exception):
    """A file or folder cannot be used. The message names it, the cause and the fix."""


class UsageError(InputError):
    """An argument or a setting is wrong."""


class RunError(Exception):
    """A federation could not go on. Its last whole round is kept."""


class DiskFullError(RunError, OSError):
    """A disk has no room for what is being written. The message names the disk, and no earlier file is harmed."""

    errno = ENOSPC


def each_of[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Try every item, then raise one error with a line for each that failed."""
    results, problems = [], []
    for item in items:
        try:
            results.append(function(item))
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    return results
