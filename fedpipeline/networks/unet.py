"""A small U-Net for any labelling."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedpipeline.networks.blocks import Up, convolution, probabilities_of
from fedpipeline.networks.strict import StrictNetwork

BACKGROUND_LOGIT = 3.0  # at the start; most of a slice is background


class UNet(StrictNetwork):
    """Turns slabs into class probabilities. Its decoder adds the encoder's features, which is cheaper than joining.

    Args:
        channels: channels of a slab.
        classes: classes besides the background.
        widths: channels at each scale. The sides of a slab are multiples of 2 for each scale after the first.
    """

    def __init__(self, *, channels: int, classes: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([convolution(channels, widths[0])])  # a second one would cost more than it gives
        for inputs, outputs in pairwise(widths):
            self.encoder.append(nn.Sequential(convolution(inputs, outputs, stride=2), convolution(outputs, outputs)))
        self.decoder = nn.ModuleList(Up(inputs, outputs) for inputs, outputs in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes + 1, 1)
        self.head.bias.data[0] = BACKGROUND_LOGIT  # type: ignore[union-attr]

    def forward(self, slabs: Tensor) -> Tensor:
        """Probabilities (N, 1 + class, H, W)."""
        return probabilities_of(self.logits(slabs).float())

    def logits(self, slabs: Tensor) -> Tensor:
        x = slabs.contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        skips.pop()
        for up in self.decoder:
            x = up(x, skips.pop())
        logits: Tensor = self.head(x)
        return logits
