"""The losses. Those of the cascade take its six outputs, at strides 8; 8, 4; and 8, 4, 1."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from monai.losses import DiceCELoss
from monai.transforms import SobelGradients
from torch import Tensor, nn

LEAST_PROBABILITY = 1e-8  # keeps logarithms finite


def one_hot(label: Tensor, channels: int) -> Tensor:
    return (label[:, None] == torch.arange(channels, device=label.device)[:, None, None]).float()


def as_drawn(logits: Tensor, groups: Tensor) -> Tensor:
    """Logits (N, channel, H, W) of what each label shows, given its `groups` (N, channel) as in `Subject`.

    The probabilities of classes that a site cannot tell apart are summed, those that it has not drawn into the
    background. Any loss on the result then leaves the model free to divide that sum as other sites teach it.
    """
    channels = torch.arange(groups.shape[1], device=groups.device)
    if (groups == channels).all():
        return logits
    probabilities = logits.float().permute(0, 2, 3, 1).softmax(3)
    summed = probabilities.flatten(1, 2) @ (groups[:, :, None] == channels).float()
    return (summed + LEAST_PROBABILITY).log().view(probabilities.shape).permute(0, 3, 1, 2)


def distillation(logits: Tensor, earlier: Tensor, label: Tensor, groups: Tensor) -> Tensor:
    """How far `logits` are from the `earlier` probabilities in all that the label leaves open.

    At each pixel it is the KL divergence among the classes that the label's value may stand for.
    """
    allowed = groups[:, :, None, None] == label[:, None]
    wanted = (earlier + LEAST_PROBABILITY) * allowed
    log_probabilities = logits.float().masked_fill(~allowed, -1e4).log_softmax(1)
    return F.kl_div(log_probabilities, wanted / wanted.sum(1, keepdim=True), reduction="sum") / label.numel()


class ManyClassLoss(nn.Module):
    """Cross-entropy and `dice` times the Dice loss, as a mean over the classes that the batch holds.

    MONAI's `DiceCELoss` also counts the absent ones, which among dozens are most, and builds a one-hot label.
    """

    def __init__(self, *, dice: float) -> None:
        super().__init__()
        self.dice = dice

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        probabilities, truth = logits.float().permute(0, 2, 3, 1).flatten(0, 2).softmax(1), label.flatten().long()
        right = probabilities.gather(1, truth[:, None])[:, 0]
        sizes = truth.bincount(minlength=logits.shape[1])
        overlaps = right.new_zeros(len(sizes)).index_add(0, truth, right)
        dice = ((2 * overlaps + 1) / (probabilities.sum(0) + sizes + 1))[1:][sizes[1:] > 0]
        return self.dice * (1 - dice).sum() / max(len(dice), 1) - (right + LEAST_PROBABILITY).log().mean()


class CascadeStructureLoss(nn.Module):
    """`ManyClassLoss` at stride 1, and `coarse` times each coarser cross-entropy with the label at its centres."""

    def __init__(self, *, coarse: float, dice: float) -> None:
        super().__init__()
        self.coarse, self.full = coarse, ManyClassLoss(dice=dice)

    def forward(self, outputs: Sequence[Tensor], label: Tensor) -> Tensor:
        loss: Tensor = self.full(outputs[-1], label)
        for logits in outputs[:-1]:
            stride = label.shape[1] // logits.shape[2]
            centres = label[:, stride // 2 :: stride, stride // 2 :: stride]
            loss = loss + self.coarse * F.cross_entropy(logits.float(), centres.long())
        return loss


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
