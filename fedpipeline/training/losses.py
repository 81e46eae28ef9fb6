"""Losses over the cascade's six outputs, at strides 8; 8, 4; and 8, 4, 1."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from monai.losses import DiceCELoss
from monai.transforms import SobelGradients
from torch import Tensor, nn


def one_hot(label: Tensor, channels: int) -> Tensor:
    return (label[:, None] == torch.arange(channels, device=label.device)[:, None, None]).float()


class CascadePSPLoss(nn.Module):
    """The published loss. Every output is enlarged to the label's size first."""

    def __init__(self) -> None:
        super().__init__()
        self.sobel = SobelGradients(kernel_size=3)

    def forward(self, outputs: Sequence[Tensor], label: Tensor) -> Tensor:
        truth = one_hot(label, outputs[0].shape[1])
        return torch.stack([self._at_stride(logits.float(), truth) for logits in outputs]).sum()

    def _at_stride(self, logits: Tensor, truth: Tensor) -> Tensor:
        stride = truth.shape[2] // logits.shape[2]
        logits = F.interpolate(logits, truth.shape[2:], mode="bilinear")
        if stride == 8:
            return F.cross_entropy(logits, truth)
        mask, target = logits.softmax(1)[:, 1:], truth[:, 1:]
        l1_and_l2 = F.l1_loss(mask, target) + F.mse_loss(mask, target)
        if stride == 4:
            return F.cross_entropy(logits, truth) / 2 + l1_and_l2 / 4
        return l1_and_l2 + 5 * self.sobel((mask - target).flatten(0, 1)).as_subclass(Tensor).abs().mean()


class CascadeDiceLoss(nn.Module):
    """Cross-entropy and `dice` times the Dice loss at stride 1, and `coarse` times each coarser cross-entropy."""

    def __init__(self, *, coarse: float, dice: float = 1.0) -> None:
        super().__init__()
        self.coarse = coarse
        self.full = DiceCELoss(
            include_background=False, softmax=True, batch=True, smooth_nr=1, smooth_dr=1, lambda_dice=dice
        )

    def forward(self, outputs: Sequence[Tensor], label: Tensor) -> Tensor:
        *coarser, full = (logits.float().contiguous() for logits in outputs)
        truth = one_hot(label, full.shape[1])
        shares = {size: F.avg_pool2d(truth, truth.shape[2] // size) for size in {o.shape[2] for o in coarser}}
        coarse = sum(F.cross_entropy(logits, shares[logits.shape[2]]) for logits in coarser)
        return self.full(full, truth) + self.coarse * coarse
