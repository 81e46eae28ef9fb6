"""Batches of random slices from a few subjects."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from monai.transforms import Compose
from torch import Tensor

from fedpipeline.datasets.cohort import Record, load_record
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.tasks import Task
from fedpipeline.training.migration import migrated

HELD = 12  # subjects that stay in memory while batches are drawn from them


class SliceLoader:
    """An epoch is `steps` batches or, if that is None, as many slices as the subjects hold.

    Unlike torch's loader it never touches the global random state, so sites can train side by side
    and still repeat exactly.
    """

    def __init__(
        self,
        data: Sequence[Record],
        *,
        task: Task,
        slicing: Slicing,
        transform: Compose,
        batch_size: int,
        steps: int | None,
    ) -> None:
        self.subjects = [load_record(record, task) for record in data]
        self.slices = sum(slicing.count(subject.shape) for subject in self.subjects)
        self.task, self.slicing, self.transform, self.batch_size = task, slicing, migrated(transform), batch_size
        self.steps = steps or -(-self.slices // batch_size)
        self.seed(0)

    def seed(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.transform.set_random_state(seed)

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """The subjects take turns in groups, each for its share of the steps."""
        order = self.random.permutation(len(self.subjects))
        for first in range(0, len(order), HELD):
            subjects = [self.subjects[index] for index in order[first : first + HELD]]
            _held = [(subject.image, subject.label) for subject in subjects]
            for _ in range(self.steps * first // len(order), self.steps * (first + len(subjects)) // len(order)):
                chosen = self.random.integers(len(subjects), size=self.batch_size).tolist()
                items = [self.transform({"subject": subjects[index]}) for index in chosen]
                keys = items[0].keys() - {"whole"}  # whole slices differ in size, and only transforms need them
                yield {key: torch.from_numpy(np.stack([item[key] for item in items])) for key in keys}
