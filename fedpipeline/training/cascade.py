"""Training the refiner on the masks of its frozen ThreshNet."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedpipeline.networks import Refiner
from fedpipeline.training.hardware import autocast
from fedpipeline.training.trainer import SliceTrainer


class CascadeTrainer(SliceTrainer):
    network: Refiner

    def loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        with torch.no_grad():
            masks = self.network.coarse_masks(batch["image"], batch["view"], batch["maximum"])
        with autocast(self.state.device):
            outputs = self.network.cascade(batch["image"], masks)
        loss: Tensor = self.loss_function(outputs, batch["label"])
        return loss
