"""ThreshNet (Prajapati and El-Wakeel, 2024): a deep Q-network that segments by picking thresholds."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedpipeline.networks.strict import StrictNetwork


class ThreshNet(StrictNetwork):
    """Looks at a slice and the current masks, and values each lower and upper level of each class.

    Args:
        classes: tissues to threshold, darkest first.
        view: side, in pixels, of the copy of the slice that the agent sees.
        widths: channels of the convolutions. The first has stride `first_stride`, the others 2.
        hidden: units between the convolutions and the duelling heads.
        histogram: whether the agent also sees how many pixels lie at each level.
        floor: the lowest level, as a share of the maximum. The paper's is 0.5.
        maximum: the highest level, in conformed intensity. None takes each slice's own, as the paper does.
    """

    def __init__(
        self,
        *,
        classes: int,
        view: int,
        widths: Sequence[int],
        first_stride: int,
        hidden: int,
        histogram: bool,
        floor: float,
        maximum: float | None,
    ) -> None:
        super().__init__()
        self.classes, self.view, self.histogram = classes, view, histogram
        self.floor, self.maximum = float(floor), float(maximum or 0)
        self.levels, self.steps = 50, 3
        layers: list[nn.Module] = [nn.Conv2d(1 + classes, widths[0], first_stride, first_stride), nn.ReLU()]
        for narrow, wide in pairwise(widths):
            layers += [nn.Conv2d(narrow, wide, 3, 2, 1), nn.ReLU()]
        self.convolutions = nn.Sequential(*layers, nn.Flatten())
        features = widths[-1] * (view // first_stride // 2 ** (len(widths) - 1)) ** 2 + histogram * self.levels
        self.dense = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
        self.value = nn.Linear(hidden, classes)
        self.advantage = nn.Linear(hidden, classes * 2 * self.levels)

    def forward(self, slices: Tensor) -> Tensor:
        """Label slices (N, 1, H, W), one-hot with the background first."""
        view, maximum = self.observe(slices)
        return self.one_hot(self.threshold(slices / maximum, self.choose(view)))

    def observe(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        """The agent's view of each slice, scaled so that its maximum is 1, and that maximum."""
        if self.maximum > 0:
            maximum = torch.full_like(slices[:, :, :1, :1], self.maximum)
        else:
            maximum = slices.amax((1, 2, 3), keepdim=True).clamp(min=1e-6)
        # Whole-number indices pick the same pixels in every runtime; nearest-neighbour resizing does not.
        middles = torch.arange(1, 2 * self.view, 2, device=slices.device)
        rows, columns = middles * slices.shape[2] // (2 * self.view), middles * slices.shape[3] // (2 * self.view)
        return slices.index_select(2, rows).index_select(3, columns) / maximum, maximum

    def level_of(self, scaled: Tensor) -> Tensor:
        """Algorithm 1, inverted: the highest level at or under each pixel, or -1 for none and for background."""
        level = ((scaled - self.floor) * (self.levels / (1 - self.floor))).floor().clamp(-1, self.levels - 1)
        return level.masked_fill(scaled <= 0, -1.0)

    def threshold(self, scaled: Tensor, actions: Tensor) -> Tensor:
        """Masks (N, class, H, W) of the pixels from the lower to the upper level of `actions` (N, class, 2)."""
        level, bounds = self.level_of(scaled), actions.to(scaled.dtype)[:, :, :, None, None]
        return ((level >= bounds[:, :, 0]) & (level <= bounds[:, :, 1])).to(scaled.dtype)

    def blank(self, view: Tensor) -> Tensor:
        """Actions whose masks are empty: the state before the first step."""
        return torch.full((view.shape[0], self.classes, 2), self.levels, dtype=torch.long, device=view.device)

    def q_values(self, view: Tensor, previous: Tensor) -> Tensor:
        """Q of shape (N, class, 2, level) in the state that the `previous` actions left."""
        features = self.convolutions(torch.cat([view, self.threshold(view, previous)], 1))
        if self.histogram:
            features = torch.cat([features, self._histogram(view)], 1)
        hidden = self.dense(features)
        advantage = self.advantage(hidden).float().reshape(-1, self.classes, 2, self.levels)
        return self.value(hidden).float()[:, :, None, None] + advantage - advantage.mean(3, keepdim=True)

    def choose(self, view: Tensor) -> Tensor:
        """The actions after three greedy steps from a blank mask."""
        actions = self.blank(view)
        for _ in range(self.steps):
            actions = self.q_values(view, actions).argmax(3)
        return actions

    def one_hot(self, masks: Tensor) -> Tensor:
        """Add a background channel, and give a pixel that several masks claim to the brightest class."""
        free = torch.ones_like(masks[:, :1])
        channels: list[Tensor] = []
        for index in range(self.classes - 1, -1, -1):
            channels.insert(0, masks[:, index : index + 1] * free)
            free = free - channels[0]
        return torch.cat([free] + channels, 1)  # noqa: RUF005 (TorchScript cannot unpack a list)

    def _histogram(self, view: Tensor) -> Tensor:
        bins = self.level_of(view).flatten(1).long() + 1
        counts = view.new_zeros((view.shape[0], self.levels + 1)).scatter_add(1, bins, torch.ones_like(view).flatten(1))
        return F.normalize(counts[:, 1:], p=1.0, dim=1) * self.levels
