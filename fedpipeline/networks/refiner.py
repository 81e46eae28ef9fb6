"""The refiner: CascadePSP (Cheng et al., 2020) with three residual blocks in place of ResNet-50."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedpipeline.networks.blocks import Up, convolution, probabilities_of
from fedpipeline.networks.strict import StrictNetwork
from fedpipeline.networks.threshnet import ThreshNet


class Refiner(StrictNetwork):
    """Turns slabs into class probabilities: a frozen ThreshNet, then three passes of one network.

    Args:
        threshnet: the first stage. It is saved with the refiner, but never trained by it.
        channels: channels of a slab.
        centre: the channel that holds the slice to label.
        widths: channels at strides 1, 2, 4 and 8.
        depth: convolutions in the branch of each residual block.
        shared_stages: how many of the four encoder stages run once, before the passes' masks join in.
            With 0, as published, every pass starts from the image. With 3 the coarse passes cost little.
        tissues: where it labels structures, ThreshNet's class for each, counting from 1. A pass hands on their sums.
        passes: how many are run. With fewer than three, the first are left out.
    """

    def __init__(
        self,
        *,
        threshnet: ThreshNet,
        channels: int,
        centre: int,
        widths: Sequence[int],
        depth: int,
        shared_stages: int,
        tissues: Sequence[int] | None = None,
        passes: int = 3,
    ) -> None:
        super().__init__()
        self.threshnet, self.centre = threshnet.requires_grad_(False), centre
        classes, self.passes = threshnet.classes, passes
        sums = torch.tensor([0, *(tissues or range(1, classes + 1))]) == torch.arange(1, classes + 1)[:, None]
        self.sums_structures = sums.shape[1] > classes + 1
        self.sums: Tensor
        self.register_buffer("sums", sums.float()[:, :, None, None], persistent=False)
        inputs = [channels + classes, *widths[:3]]
        inputs[shared_stages] += 2 * classes
        stages = [convolution(inputs[0], widths[0]), *(Residual(inputs[i], widths[i], depth) for i in (1, 2, 3))]
        self.shared, self.repeated = nn.ModuleList(stages[:shared_stages]), nn.ModuleList(stages[shared_stages:])
        self.pyramid = PyramidPooling(widths[3])
        self.up4, self.up2, self.up1 = (Up(widths[i + 1], widths[i]) for i in (2, 1, 0))
        self.head8, self.head4, self.head1 = (nn.Conv2d(widths[i], sums.shape[1], 1) for i in (3, 2, 0))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.threshnet.eval()
        return self

    def forward(self, slabs: Tensor) -> Tensor:
        """Probabilities (N, 1 + class, H, W) for whole slabs, whose H and W are multiples of 8."""
        view, maximum = self.threshnet.observe(slabs[:, self.centre : self.centre + 1])
        return probabilities_of(self.cascade(slabs, self.coarse_masks(slabs, view, maximum), self.passes)[-1].float())

    def coarse_masks(self, slabs: Tensor, view: Tensor, maximum: Tensor) -> Tensor:
        """ThreshNet's masks on `slabs`, which may be patches of the slices that `view` shows whole."""
        return self.threshnet.threshold(slabs[:, self.centre : self.centre + 1] / maximum, self.threshnet.choose(view))

    def cascade(self, slabs: Tensor, masks: Tensor, passes: int = 3, detached: bool = False) -> list[Tensor]:
        """The logits of the three passes, at strides 8; 8, 4; and 8, 4, 1.

        With fewer `passes` the first are left out. With `detached`, no gradient flows from a pass to the one before.
        """
        shared = [torch.cat([slabs, masks], 1).contiguous(memory_format=torch.channels_last)]
        for stage in self.shared:
            shared.append(stage(shared[-1]))
        stride = max(1, int(2 ** (len(self.shared) - 1)))
        coarser = finer = F.avg_pool2d(masks, stride)
        outputs: list[Tensor] = []

        if passes > 2:
            outputs.append(self.head8(self._encode(shared, coarser, finer)[4]))
            coarser = finer = self._as_mask(outputs[-1], 8 // stride, detached)

        if passes > 1:
            features = self._encode(shared, coarser, finer)
            outputs += [self.head8(features[4]), self.head4(self.up4(features[4], features[3]))]
            coarser = self._as_mask(outputs[-2], 8 // stride, detached)
            finer = self._as_mask(outputs[-1], 4 // stride, detached)

        features = self._encode(shared, coarser, finer)
        decoded = self.up4(features[4], features[3])
        full = self.head1(self.up1(self.up2(decoded, features[2]), features[1]))
        outputs += [self.head8(features[4]), self.head4(decoded), full]
        return outputs

    def _encode(self, shared: list[Tensor], coarser: Tensor, finer: Tensor) -> list[Tensor]:
        """The input, then the features at strides 1, 2, 4 and 8."""
        features = shared.copy()
        x = torch.cat([shared[-1], coarser, finer], 1).contiguous(memory_format=torch.channels_last)
        for stage in self.repeated:
            x = stage(x)
            features.append(x)
        features[-1] = self.pyramid(x)
        return features

    def _as_mask(self, logits: Tensor, scale: int, detached: bool) -> Tensor:
        """One pass's output as the next one's input: the probabilities of ThreshNet's classes, enlarged."""
        probabilities = (logits.detach() if detached else logits).softmax(1)
        masks = F.conv2d(probabilities, self.sums) if self.sums_structures else probabilities[:, 1:]
        return F.interpolate(masks, scale_factor=float(scale), mode="bilinear")


class Residual(nn.Module):
    """Halves the resolution, then adds a branch of `depth` convolutions."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.down = convolution(inputs, outputs, stride=2)
        self.branch = nn.Sequential(*(convolution(outputs, outputs) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.branch(x)


class PyramidPooling(nn.Module):
    """Adds to each pixel what the means over 1, 2, 3 and 6 bins a side say.

    Pooling is a matrix product, because `adaptive_avg_pool2d` exports to ONNX wrongly for other sizes.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bins = [1, 2, 3, 6]
        self.weight = nn.Parameter(torch.zeros(len(self.bins), width, width))
        nn.init.normal_(self.weight, std=0.5 / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.flatten(2).transpose(1, 2)
        context = pixels
        for index, bins in enumerate(self.bins):
            rows, columns = overlaps(bins, x.shape[2], x), overlaps(bins, x.shape[3], x)
            spread = (rows[:, None, :, None] * columns[None, :, None, :]).flatten(2).flatten(0, 1)
            means = (spread / spread.sum(1, keepdim=True)) @ pixels
            context = context + spread.T @ F.relu(means @ self.weight[index])
        return context.transpose(1, 2).reshape(x.shape)


def overlaps(bins: int, size: int, like: Tensor) -> Tensor:
    """The share of each of `size` pixels that lies in each of `bins` equal bins: (bins, size)."""
    starts = torch.arange(size, device=like.device)[None, :] * bins
    edges = torch.arange(bins, device=like.device)[:, None] * size
    return (torch.minimum(starts + bins, edges + size) - torch.maximum(starts, edges)).clamp(min=0).float() / bins
