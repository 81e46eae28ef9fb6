"""Training SUMNet against the rVTT discriminators."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from ignite.engine import Events
from torch import Tensor

from fedpipeline.networks import SUMNet
from fedpipeline.networks.discriminators import Discriminators
from fedpipeline.training.hardware import autocast, place, seeded
from fedpipeline.training.losses import as_drawn, one_hot
from fedpipeline.training.trainers.base import SliceTrainer

Placement = Literal["none", "shared", "local"]


class AdversarialTrainer(SliceTrainer):
    """The segmenter minimises its own loss less `adversarial_weight` times the discriminators'.

    One backward pass serves both sides: the discriminators' gradient is turned round and scaled where
    it enters the segmenter.

    Args:
        discriminators: whether there are none, or they are averaged with the other sites', or kept local.
    """

    network: SUMNet

    def __init__(
        self, *, discriminators: Placement, discriminator_width: int, adversarial_weight: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.adversarial_weight = adversarial_weight
        self.discriminators: Discriminators | None = None
        if discriminators != "none":
            task = self.data_loader.task
            with seeded(self.seed):
                self.discriminators = Discriminators(
                    sequences=len(task.channels), classes=len(task.classes), width=discriminator_width
                )
            place(self.discriminators, self.state.device)
            self.discriminator_optimizer = torch.optim.Adam(
                self.discriminators.parameters(), 2e-4, (0.5, 0.999), fused=True
            )
            self.add_event_handler(Events.ITERATION_COMPLETED, self._step_discriminators)
            if discriminators == "shared":
                self.companions["discriminators"] = self.discriminators

    def loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        with autocast(self.state.device):
            logits = self.network.logits(batch["image"])
        forgetting, logits = self.forgetting(logits, batch), as_drawn(logits.float(), batch["groups"])
        truth = one_hot(batch["label"], logits.shape[1])
        loss: Tensor = self.loss_function(logits, truth) + forgetting
        if self.discriminators is None or not logits.requires_grad:
            return loss
        prediction = logits.softmax(1)[:, 1:]
        prediction.register_hook(lambda gradient: -self.adversarial_weight * gradient)
        swapped = torch.rand(len(self.discriminators.judges), len(logits), generator=self.generator) < 0.5
        slices = batch["image"][:, self.data_loader.slicing.centre]
        with autocast(self.state.device):
            discriminator_loss: Tensor = self.discriminators(
                slices, truth[:, 1:], prediction, swapped.to(logits.device)
            )
        return loss + (
            discriminator_loss - discriminator_loss.detach()
        )  # the value that is reported stays the segmenter's own

    def local_state(self) -> dict[str, Any]:
        state = super().local_state()
        if self.discriminators:  # stored checkpoints hold their optimiser under "judges"
            state.update(
                discriminators=self.discriminators.state_dict(), judges=self.discriminator_optimizer.state_dict()
            )
        return state

    def load_local_state(self, state: Mapping[str, Any]) -> None:
        super().load_local_state(state)
        if self.discriminators:
            self.discriminators.load_state_dict(state["discriminators"])
            self.discriminator_optimizer.load_state_dict(state["judges"])

    def _step_discriminators(self) -> None:
        self.discriminator_optimizer.step()
        self.discriminator_optimizer.zero_grad()
