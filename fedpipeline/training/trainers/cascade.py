"""Training the refiner on the masks of its frozen ThreshNet."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedpipeline.networks import Refiner
from fedpipeline.training.hardware import autocast
from fedpipeline.training.losses import as_drawn
from fedpipeline.training.trainers.base import SliceTrainer


class CascadeTrainer(SliceTrainer):
    """With `recycle`, a step runs any number of the passes and learns from the last alone. They share their weights."""

    network: Refiner

    def __init__(self, *, recycle: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.recycle = recycle

    def loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        with torch.no_grad():
            masks = self.network.coarse_masks(batch["image"], batch["view"], batch["maximum"])
        with autocast(self.state.device):
            if self.recycle:
                passes = int(torch.randint(1, self.network.passes + 1, (), generator=self.generator))
                outputs = self.network.cascade(batch["image"], masks, passes, detached=True)[-3:]
            else:
                outputs = self.network.cascade(batch["image"], masks, self.network.passes)
        loss: Tensor = self.loss_function([as_drawn(each, batch["groups"]) for each in outputs], batch["label"])
        return loss + self.forgetting(outputs[-1], batch)
