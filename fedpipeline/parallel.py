"""Working on several cases at once. Reading, NumPy and ONNX Runtime all release the interpreter."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

MOST_CASES = 4  # in memory at once; a fine head takes about 1 GiB


def lanes(cases: int, threads: int) -> int:
    """How many cases to work on at once."""
    return max(min(cases, threads, MOST_CASES), 1)


@contextmanager
def side_by_side[Item, Result](
    work: Callable[[Item], Result], cases: Sequence[Item], threads: int
) -> Iterator[Iterator[Result]]:
    """The results in the cases' order. Leaving the block early drops the cases that have not begun."""
    if (count := lanes(len(cases), threads)) == 1:
        yield map(work, cases)
        return
    with abandoning(ThreadPoolExecutor(count)) as pool:
        yield pool.map(work, cases)


@contextmanager
def abandoning(pool: Executor) -> Iterator[Executor]:
    """Close the pool after the block, and drop the jobs that have not begun, so that Ctrl-C need not wait for them."""
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
