"""Making scans and batches in other processes, since one core cannot keep a GPU busy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset

from fedpipeline.machine import cores


@dataclass
class _Work(Dataset):
    work: Callable[[Any], Any]

    def __getitem__(self, job: Any) -> Any:
        return self.work(job)


def in_workers(
    work: Callable[[Any], Any], jobs: Iterable[Any], *, share: float = 1.0, kept: bool = False
) -> DataLoader:
    """The results of `work` in the order of `jobs`, from a `share` of the cores.

    The workers are forked, so they see all that this process holds. If they are `kept`, they serve each later pass over
    `jobs` too.
    """
    return DataLoader(
        _Work(work),
        batch_size=None,
        sampler=jobs,
        num_workers=max(round(share * cores()), 1),
        collate_fn=lambda result: result,
        pin_memory=kept and torch.cuda.is_available(),
        worker_init_fn=_keep_to_one_thread,
        multiprocessing_context="fork",
        prefetch_factor=3,
        persistent_workers=kept,
    )


def _keep_to_one_thread(worker: int) -> None:
    threadpool_limits(1)
