"""SUMNet (Nandamuri et al., 2019): a VGG11 encoder, and a decoder that unpools and concatenates its features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedpipeline.networks.layers import Layer
from fedpipeline.networks.strict import StrictNetwork

DEPTHS = (1, 1, 2, 2, 2)  # convolutions at each scale, in the encoder and in the decoder alike
STEPS = (-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0)  # whole standard units; inputs hold their inverse hyperbolic sines


class SUMNet(StrictNetwork):
    """Turns slabs, whose sides are multiples of 32, into class probabilities.

    Args:
        channels: channels of a slab.
        classes: classes besides the background.
        widths: channels of each group, in the order of `groups`. With unpooling there are 12: the 8 encoder
            convolutions, the first decoder convolution at scales 5, 4 and 3, and the last of all. Transposed
            convolution unties 9 more, which are as wide as with unpooling unless they are given too.
        batch_norm: whether each convolution is followed by one.
        transposed: whether to enlarge by transposed convolution instead of unpooling.
        stepped: the channels, those of the slice to label, that the first layer also sees as sharp steps at `STEPS`.
            Lesions are often drawn along a threshold of a map, which a smooth network finds only slowly.
    """

    def __init__(
        self,
        *,
        channels: int,
        classes: int,
        widths: Sequence[int],
        batch_norm: bool,
        transposed: bool,
        stepped: slice | None = None,
    ) -> None:
        super().__init__()
        self.first: int = stepped.start if stepped else 0
        self.last: int = stepped.stop if stepped else 0
        self.steps: Tensor
        self.register_buffer("steps", torch.tensor(STEPS).asinh()[:, None, None], persistent=False)
        self.sharpness = 40.0
        channels += (self.last - self.first) * len(STEPS)
        self.layers, twins = _wiring(transposed)
        self.groups = [layer.output for layer in self.layers if layer.output and layer.output not in twins]
        self.groups = [*dict.fromkeys(self.groups), *twins]
        width = dict(zip(self.groups, widths, strict=False))
        width |= {group: width[twin] for group, twin in twins.items() if group not in width}

        modules: dict[str, nn.Module] = {}
        for layer in self.layers:
            inputs = sum(width[group] for group in layer.inputs) if layer.inputs else channels
            if layer.output is None:
                self.head = nn.Conv2d(inputs, classes + 1, 1)
            elif layer.transposed:
                modules[layer.name] = nn.ConvTranspose2d(inputs, width[layer.output], 2, 2)
            else:
                modules[layer.name] = _convolution(inputs, width[layer.output], batch_norm)

        def block(prefix: str) -> nn.Sequential:
            return nn.Sequential(*(module for name, module in modules.items() if name.startswith(prefix)))

        self.encoder = nn.ModuleList(block(f"encoder.{scale}.") for scale in range(5))
        self.decoder = nn.ModuleList(
            Up(modules.get(f"decoder.{n}.enlarge"), block(f"decoder.{n}.merge.")) for n in range(5)
        )
        self.head.bias.data[1:] = -4  # type: ignore[union-attr]  # lesions are rare

    __jit_ignored_attributes__ = ["layers", "groups"]  # noqa: RUF012

    def forward(self, slabs: Tensor) -> Tensor:
        return self.logits(slabs).float().softmax(1)

    def logits(self, slabs: Tensor) -> Tensor:
        if self.last:
            steps = (slabs[:, self.first : self.last, None] - self.steps) * self.sharpness
            slabs = torch.cat([slabs, steps.clamp(-1, 1).flatten(1, 2)], 1)
        x = slabs.contiguous(memory_format=torch.channels_last)
        skips: list[tuple[Tensor, Tensor]] = []
        for stage in self.encoder:
            features = stage(x)
            x, indices = F.max_pool2d_with_indices(features, [2, 2], [2, 2], return_indices=True)
            skips.append((features, indices))
        for up in self.decoder:
            features, indices = skips.pop()
            x = up(x, features, indices)
        logits: Tensor = self.head(x)
        return logits


class Up(nn.Module):
    def __init__(self, enlarge: nn.Module | None, merge: nn.Module) -> None:
        super().__init__()
        self.enlarge, self.merge = enlarge, merge

    def forward(self, x: Tensor, skip: Tensor, indices: Tensor) -> Tensor:
        x = self.enlarge(x) if self.enlarge is not None else unpool(x, indices)
        merged: Tensor = self.merge(torch.cat([x, skip], 1))
        return merged


def unpool(x: Tensor, indices: Tensor) -> Tensor:
    """`max_unpool2d`, written as a scatter because the ONNX tracer refuses it."""
    count, channels, height, width = x.shape
    values, places = x.permute(0, 2, 3, 1).flatten(1, 2), indices.permute(0, 2, 3, 1).flatten(1, 2)
    spread = values.new_zeros((count, 4 * height * width, channels)).scatter(1, places, values)
    return spread.reshape(count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def _convolution(inputs: int, outputs: int, batch_norm: bool) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=not batch_norm)
    if not batch_norm:  # the signal would fade over 16 layers of the default
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(), nn.ReLU(inplace=True))


def _wiring(transposed: bool) -> tuple[list[Layer], dict[str, str]]:
    """The layers in forward order and, for each group that transposed convolution unties, its twin."""
    layers: list[Layer] = []
    skips, twins = [], {}
    last = ""
    for scale, depth in enumerate(DEPTHS):
        for name in (f"encoder.{scale}.{index}" for index in range(depth)):
            layers.append(Layer(name, (last,) if last else None, name))
            last = name
        skips.append(last)
    for stage, depth in enumerate(reversed(DEPTHS)):
        skip = skips.pop()
        if transposed:
            layers.append(Layer(name := f"decoder.{stage}.enlarge", (last,), name, transposed=True))
            last, twins[name] = name, skip
        inputs: tuple[str, ...] = (last, skip)
        for index in range(depth):
            name = last = f"decoder.{stage}.merge.{index}"
            # Unpooling puts each channel where the encoder's channel of the same number peaked.
            if index == depth - 1 and skips and transposed:
                twins[name] = skips[-1]
            elif index == depth - 1 and skips:
                last = skips[-1]
            layers.append(Layer(name, inputs, last))
            inputs = (last,)
    return [*layers, Layer("head", (last,), None)], twins
