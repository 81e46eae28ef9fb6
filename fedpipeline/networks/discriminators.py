"""The relativistic visual Turing test (Sathish et al., 2019)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Discriminators(nn.Module):
    """Each is shown a slice and two maps in shuffled order, and says which came first.

    One for each class tells its truth from its prediction. With several classes, one more tells the
    first class's prediction from the second's: penumbra from core.

    Args:
        sequences: channels of a slice.
        width: channels of the first of five convolutions; each next one doubles them.
    """

    def __init__(self, *, sequences: int, classes: int, width: int) -> None:
        super().__init__()
        # Stored checkpoints know the discriminators by this attribute's name.
        self.judges = nn.ModuleList(_discriminator(sequences + 2, width) for _ in range(classes + (classes > 1)))

    def forward(self, slices: Tensor, truth: Tensor, prediction: Tensor, swapped: Tensor) -> Tensor:
        """The sum of their losses, for maps (N, class, H, W) and `swapped` (discriminator, N), true or false."""
        pairs = [torch.stack(maps, 1) for maps in zip(truth.unbind(1), prediction.unbind(1), strict=True)]
        losses = []
        for discriminator, pair, swap in zip(self.judges, [*pairs, prediction[:, :2]], swapped, strict=False):
            shown = torch.where(swap[:, None, None, None], pair.flip(1), pair)
            logit = discriminator(torch.cat([slices, shown], 1)).float().mean((1, 2, 3))
            losses.append(F.binary_cross_entropy_with_logits(logit, swap.float()))
        return torch.stack(losses).sum()


def _discriminator(channels: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([channels, width, 2 * width, 4 * width, 8 * width]):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 4, 2, 1))
