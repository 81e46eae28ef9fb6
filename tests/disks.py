"""A disk that fills, without a mount: the system refuses to let any file of this process grow past a size."""

import resource
from contextlib import contextmanager


@contextmanager
def small_disk(size=None):
    """Yields a function that sets the size, for a disk that is to fill later."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def leave_room(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))

    try:
        leave_room(size or before[0])
        yield leave_room
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
