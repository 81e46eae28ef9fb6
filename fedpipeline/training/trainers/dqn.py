"""Training ThreshNet: a double, duelling DQN with one branch for each level that it picks."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor

from fedpipeline.networks import ThreshNet
from fedpipeline.training.trainers.base import SliceTrainer
from fedpipeline.training.trainers.replay import ReplayBuffer
from fedpipeline.training.trainers.rewards import dice_between, reward

DISCOUNT = 0.9
LEAST_EXPLORATION = 0.05
EXPLORING_SHARE = 0.2  # of the schedule, over which epsilon falls from 1


class DQNTrainer(SliceTrainer):
    """Each step plays one episode on every slice of the batch, then learns from replayed transitions.

    It computes in float32 everywhere: bfloat16 cannot tell neighbouring levels' values apart.

    Args:
        replay_size: transitions kept.
        replay_batch: transitions in each update.
        target_period: steps between copies to the target network. Each epoch starts with one.
        counterfactual: also learn the value of every level that a branch did not pick. Its reward is a
            look-up, and its future is that of the level picked, since the next step replaces the mask.
    """

    network: ThreshNet

    def __init__(
        self, *, replay_size: int, replay_batch: int, target_period: int, counterfactual: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.replay, self.replay_batch = ReplayBuffer(replay_size // self.network.steps), replay_batch
        self.target, self.counterfactual = deepcopy(self.network).requires_grad_(False), counterfactual
        self.add_event_handler(Events.EPOCH_STARTED | Events.ITERATION_STARTED(every=target_period), self._sync_target)

    @property
    def epsilon(self) -> float:
        return max(1 - self.progress / EXPLORING_SHARE, LEAST_EXPLORATION)

    def loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        self.replay.add(
            {"view": batch["view"].half(), "tallies": batch["tallies"], "actions": self.play(batch["view"])}
        )

        episodes = {
            k: v.to(self.state.device) for k, v in self.replay.sample(self.replay_batch, self.generator).items()
        }
        rows, step = torch.arange(self.replay_batch), self._randint(self.network.steps, (self.replay_batch,))
        view, before, action = (
            episodes["view"].float(),
            episodes["actions"][rows, step],
            episodes["actions"][rows, step + 1],
        )

        unfinished = (step < self.network.steps - 1)[:, None, None, None]
        target = self.rewards(episodes["tallies"], action) + DISCOUNT * unfinished * self.value_after(view, action)
        q = self.network.q_values(view, before)
        drawn = episodes["tallies"][:, :, 1, -1] > 0
        target = torch.where(drawn[:, :, None, None], target, q.detach())
        if not self.counterfactual:
            q, target = q.gather(3, action[..., None]), target.gather(3, action[..., None])
        loss: Tensor = self.loss_function(q, target)
        return loss

    @torch.no_grad()
    def play(self, view: Tensor) -> Tensor:
        """Three epsilon-greedy steps. Returns (N, 4, class, 2): the blank start, then each action."""
        actions = [self.network.blank(view)]
        for _ in range(self.network.steps):
            greedy = self.network.q_values(view, actions[-1]).argmax(3)
            explore = torch.rand(greedy.shape, generator=self.generator).to(view.device) < self.epsilon
            actions.append(torch.where(explore, self._randint(self.network.levels, greedy.shape), greedy))
        return torch.stack(actions, 1)

    def rewards(self, tallies: Tensor, action: Tensor) -> Tensor:
        """The reward (N, class, 2, level) of each level of a branch, the other branch as in `action`."""
        every = torch.arange(self.network.levels, device=action.device).expand(*action.shape[:2], -1)
        lower, upper = (side.expand_as(every) for side in action.split(1, 2))
        return reward(torch.stack([dice_between(tallies, every, upper), dice_between(tallies, lower, every)], 2))

    @torch.no_grad()
    def value_after(self, view: Tensor, action: Tensor) -> Tensor:
        """Double DQN: the network picks the next action, and the target network values it."""
        picked = self.network.q_values(view, action).argmax(3, keepdim=True)
        return self.target.q_values(view, action).gather(3, picked).mean(2, keepdim=True)

    def local_state(self) -> dict[str, Any]:
        return super().local_state() | {"replay": self.replay.state_dict()}

    def load_local_state(self, state: Mapping[str, Any]) -> None:
        super().load_local_state(state)
        self.replay.load_state_dict(state["replay"])

    def _sync_target(self) -> None:
        self.target.load_state_dict(self.network.state_dict())

    def _randint(self, high: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(high, shape, generator=self.generator).to(self.state.device)
