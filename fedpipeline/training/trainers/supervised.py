"""Training the U-Net on its labels alone."""

from collections.abc import Mapping

from torch import Tensor

from fedpipeline.networks import UNet
from fedpipeline.training.hardware import autocast
from fedpipeline.training.losses import as_drawn
from fedpipeline.training.trainers.base import SliceTrainer


class LogitsTrainer(SliceTrainer):
    """Minimises the loss of a network's `logits` against the label."""

    network: UNet

    def loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        with autocast(self.state.device):
            logits = self.network.logits(batch["image"])
        loss: Tensor = self.loss_function(as_drawn(logits, batch["groups"]), batch["label"])
        return loss + self.forgetting(logits, batch)
