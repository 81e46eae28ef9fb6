"""Train the brain extractor: python -m extractor.train --brain SCAN LABEL ... --head SCAN MASK ... --out FILE"""

import argparse
import warnings
from pathlib import Path

import torch
from monai.losses import DiceCELoss
from torch import Tensor, nn

from extractor.heads import Heads, Source, load_source
from fedpipeline.training import Muon

REAL_HEADS = 0.3  # share of the steps


class Level(nn.Module):
    """A 3-D U-Net, one level at a time. It halves the grid first, which makes it quick, and has no normalisation."""

    def __init__(self, inputs: int, widths: list[int], outputs: int) -> None:
        super().__init__()
        width, *deeper = widths
        self.down = nn.Sequential(nn.Conv3d(inputs, width, 2, 2), nn.ReLU())
        self.before, self.after = (nn.Sequential(nn.Conv3d(width, width, 3, padding=1), nn.ReLU()) for _ in range(2))
        self.deeper = Level(width, deeper, width) if deeper else None
        self.up = nn.ConvTranspose3d(width, outputs, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        x = x + self.before(x)
        if self.deeper:
            x = x + self.deeper(x)
        up: Tensor = self.up(x + self.after(x))
        return up


def train(brains: list[Source], real_heads: list[Source], steps: int) -> nn.Module:
    """Returns the running mean of the weights."""
    torch.manual_seed(0)
    network = Level(1, [16, 24, 32, 48], 1).to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    mean = torch.optim.swa_utils.AveragedModel(network, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.98))
    optimizer = Muon(network.parameters(), lr=3e-3, kernel_lr=1e-2, weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1 - step / steps))
    heads, loss_of, recent = Heads(seed=0), DiceCELoss(sigmoid=True, lambda_ce=3), 0.0
    for step in range(1, steps + 1):
        sources = real_heads if real_heads and heads.chance(REAL_HEADS) else brains
        image, brain = heads.draw(sources[heads.random.integers(len(sources))])
        optimizer.zero_grad()
        loss = loss_of(network(image[None, None].to(memory_format=torch.channels_last_3d)), brain[None, None])
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
        mean.update_parameters(network)
        recent += loss.item() / 100
        if step % 100 == 0:
            print(f"step {step}: loss {recent:.4f}", flush=True)
            recent = 0.0
    return mean.module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brain", nargs=2, type=Path, action="append", required=True, help="a stripped T1, its labels")
    parser.add_argument("--head", nargs=2, type=Path, action="append", default=[], help="a whole T1, its brain mask")
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--out", required=True, help="the ONNX file")
    given = parser.parse_args()
    brains = [load_source(scan, label, whole_head=False) for scan, label in given.brain]
    network = train(brains, [load_source(scan, mask, whole_head=True) for scan, mask in given.head], given.steps)
    sizes = {name: {2: "x", 3: "y", 4: "z"} for name in ("image", "logits")}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (torch.zeros(1, 1, 32, 32, 32),),
            given.out,
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes=sizes,
            dynamo=False,
        )


if __name__ == "__main__":
    main()
