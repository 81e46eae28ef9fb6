"""What every method's Ignite trainer shares: seeding, the schedule, precision and resumable state."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from ignite.metrics import Average
from monai.engines import SupervisedTrainer
from torch import Tensor, nn

from fedpipeline.machine import keep_freed_memory
from fedpipeline.training.hardware import autocast
from fedpipeline.training.loading import SliceLoader
from fedpipeline.training.losses import distillation

WARM_UP = 0.03  # share of the schedule
LEAST_RATE = 0.005  # share of the peak rate that is left at the schedule's end and after it
LEAST_TO_SETTLE = 100  # steps that batch norm's running statistics need


class SliceTrainer(SupervisedTrainer):
    """Minimises `loss` over random slices. An epoch depends only on the state, the seed and its number.

    Args:
        epochs: the length of the whole schedule. A federation runs it a round at a time.
        decay: whether the learning rate warms up and then falls linearly, or stays as it is.
        settle: the share of the schedule after which batch norm keeps to its stored statistics. A site's batches
            all have its scanner's contrast, so their own statistics would hide from the network what it must learn.
            Fine-tuning keeps to them from its first step.
    """

    data_loader: SliceLoader

    def __init__(
        self,
        *,
        device: torch.device,
        max_epochs: int,
        epochs: int,
        decay: bool,
        seed: int,
        train_data_loader: SliceLoader,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable[..., Tensor],
        train_handlers: Sequence[Any] | None = None,
        settle: float | None = None,
    ) -> None:
        super().__init__(
            device,
            max_epochs,
            train_data_loader,
            network,
            optimizer,
            loss_function,
            train_handlers=train_handlers,
            decollate=False,
        )
        keep_freed_memory()
        self.epochs, self.decay, self.seed, self.settle = epochs, decay, seed, settle
        self.peak_rates = [group["lr"] for group in optimizer.param_groups]
        self.trainable = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.frozen: Sequence[str] = ()
        self.companions: dict[str, nn.Module] = {}  # networks that are averaged too, but are no part of the model
        self.proximal, self.anchors = 0.0, dict[str, Tensor]()
        self.fine_tunes = False
        self.teacher: nn.Module | None = None
        self.generator = torch.Generator()
        self.add_event_handler(Events.STARTED, self._set_anchors)
        self.add_event_handler(Events.STARTED, self._set_teacher)
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        Average(lambda output: output["loss"]).attach(self, "loss")

    def loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def forgetting(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor | float:
        """A loss that keeps what the weights knew, at the start of this call, of classes that are not drawn here.

        In a federation other sites teach those. In fine-tuning there may be none, and they would fade away.
        """
        if self.teacher is None:
            return 0.0
        groups = batch["groups"]
        partly_drawn = (groups != torch.arange(groups.shape[1], device=groups.device)).any(1)
        if not partly_drawn.any():
            return 0.0
        with torch.no_grad(), autocast(self.state.device):
            earlier = self.teacher(batch["image"][partly_drawn])
        loss = distillation(logits[partly_drawn], earlier, batch["label"][partly_drawn], groups[partly_drawn])
        return loss * partly_drawn.float().mean()

    @property
    def progress(self) -> float:
        """The share of the schedule that is done."""
        return float(self.state.iteration / (self.epochs * self.state.epoch_length))

    def scale_rates(self, factor: float) -> None:
        """Multiply the learning rates. A factor under 1 is taken to fine-tune weights that are trained already."""
        self.fine_tunes = factor < 1
        self.peak_rates = [rate * factor for rate in self.peak_rates]
        for group, rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = rate

    def go_to_epoch(self, epoch: int) -> None:
        self.state.epoch, self.state.iteration = epoch, epoch * self.state.epoch_length

    def freeze(self, modules: Sequence[str]) -> None:
        """Hold these modules still, and let all others train."""
        self.frozen = modules
        for name, parameter in self.trainable.items():
            parameter.requires_grad_(not name.startswith(tuple(f"{module}." for module in modules)))

    @torch.no_grad()
    def calibrate(self) -> None:
        """Replace the batch-norm statistics with their mean over one epoch, and change nothing else."""
        norms = {norm: norm.momentum for norm in self._norms()}
        if not norms:
            return
        self._start_epoch()
        self.network.train()
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
        for batch in self.data_loader:
            self._loss_of(batch)
        for norm, momentum in norms.items():
            norm.momentum = momentum

    def local_state(self) -> dict[str, Any]:
        """What a resume needs besides the weights. It stays at the site."""
        return {"optimizer": self.optimizer.state_dict()}

    def load_local_state(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])

    def _set_anchors(self) -> None:
        self.anchors = {name: p.detach().clone() for name, p in self.trainable.items()} if self.proximal else {}

    def _set_teacher(self) -> None:
        partly_drawn = any(len(set(each.groups)) < len(each.groups) for each in self.data_loader.subjects)
        self.teacher = deepcopy(self.network).eval() if self.fine_tunes and partly_drawn else None

    def _pull_to_anchors(self) -> None:
        """FedProx: add the gradient of `proximal` / 2 times the squared distance from the round's first weights."""
        for name, anchor in self.anchors.items():
            if (gradient := self.trainable[name].grad) is not None:
                gradient.add_(self.trainable[name].detach() - anchor, alpha=self.proximal)

    def _start_epoch(self) -> None:
        seed = int(np.random.SeedSequence([self.seed, self.state.epoch]).generate_state(1)[0])
        self.data_loader.seed(seed)
        self.generator.manual_seed(seed)
        self.network.train()
        for module in self.frozen:
            self.network.get_submodule(module).eval()
        if self._settled():
            for norm in self._norms():
                norm.eval()

    def _settled(self) -> bool:
        """Statistics that are out of step with this schedule came with trained weights, or were settled before."""
        if self.settle is None:
            return False
        tracked = int(self._norms()[0].get_buffer("num_batches_tracked"))
        return tracked >= LEAST_TO_SETTLE and (self.progress >= self.settle or tracked != self.state.iteration)

    def _norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.network.modules() if isinstance(module, nn.BatchNorm2d)]

    def _loss_of(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.loss({name: values.to(self.state.device) for name, values in batch.items()})

    def _iteration(self, engine: SupervisedTrainer, batchdata: dict[str, Tensor]) -> dict[str, float]:
        if self.decay:
            share = max(min(self.progress / WARM_UP, (1 - self.progress) / (1 - WARM_UP)), LEAST_RATE)
            for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
                group["lr"] = peak * share
        self.optimizer.zero_grad()
        loss = self._loss_of(batchdata)
        loss.backward()
        self._pull_to_anchors()
        self.optimizer.step()
        return {"loss": loss.item()}
