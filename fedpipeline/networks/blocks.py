"""The building blocks that the refiner and the U-Net share."""

import torch.nn.functional as F
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, *, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


class Up(nn.Module):
    """Doubles the resolution and merges the encoder's features."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrow, self.merge = nn.Conv2d(inputs, outputs, 1), convolution(outputs, outputs)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.merge(F.interpolate(self.narrow(x), scale_factor=2.0).add_(skip))


def probabilities_of(logits: Tensor) -> Tensor:
    """The softmax over channels. ONNX Runtime's own is slow over so few of them."""
    odds = (logits - logits.amax(1, keepdim=True)).exp()
    return odds / odds.sum(1, keepdim=True)
