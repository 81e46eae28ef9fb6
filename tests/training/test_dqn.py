import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fedpipeline.datasets.cohort import find_cohort
from fedpipeline.tasks import TISSUE
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.trainers.replay import ReplayBuffer
from fedpipeline.training.trainers.rewards import best_actions, dice_between, overlap_and_sizes, reward, tally
from tests.phantoms import dice, make_site, phantom

NETWORK = Bundle.shipped("threshnet", "compact").network()
IMAGE, LABEL = (torch.from_numpy(voxels).transpose(0, 1) for voxels in phantom())
SCALED = IMAGE / 110
LEVEL = st.integers(0, 49)


@given(LEVEL, LEVEL, st.integers(0, 1))
def test_the_reward_table_matches_real_thresholding(lower, upper, dilation):
    action = torch.tensor([lower, upper]).expand(1, 3, 2)
    tallies = tally(NETWORK, SCALED[13], LABEL[13], dilation=dilation)[None]
    masks = NETWORK.threshold(SCALED[None, None, 13], action)[0].bool().numpy()
    truths = [ndimage.maximum_filter(LABEL[13] == value, 2 * dilation + 1) for value in (1, 2, 3)]
    expected = [dice(mask, truth) for mask, truth in zip(masks, truths, strict=True)]
    assert dice_between(tallies, *action.split(1, 2)).flatten().tolist() == pytest.approx(expected)


def test_the_reward_is_the_papers():
    exponential = [(math.exp(5 * d) - 1) / (math.exp(5) - 1) for d in (0.7, 0.8)]
    expected = [-1, exponential[0] - 1, exponential[1], 1]
    assert reward(torch.tensor([0, 0.7, 0.8, 1])).tolist() == pytest.approx(expected)


def test_the_best_thresholds_are_those_of_an_exhaustive_search():
    noisy = SCALED + 0.2 * torch.randn(SCALED.shape, generator=torch.manual_seed(0))
    tallies = torch.stack([tally(NETWORK, noisy[index], LABEL[index]) for index in (8, 13)])
    overlap, sizes = overlap_and_sizes(tallies, *best_actions(tallies).split(1, 2))
    every = torch.cartesian_prod(torch.arange(50), torch.arange(50)).T[:, None, None].expand(2, 2, 3, -1)
    (o1, o2), (s1, s2) = overlap_and_sizes(tallies, *every)
    best = ((o1[:, :, None] + o2[:, None]) / (s1[:, :, None] + s2[:, None])).amax((1, 2))
    torch.testing.assert_close((overlap.sum(0) / sizes.sum(0)).flatten(), best)


def test_replay_keeps_the_newest_episodes_across_a_resume():
    first, second = ReplayBuffer(5), ReplayBuffer(5)
    first.add({"x": torch.arange(4)})
    first.add({"x": torch.arange(4, 7)})
    second.load_state_dict(first.state_dict())
    second.add({"x": torch.tensor([7])})
    assert set(second.sample(200, torch.manual_seed(0))["x"].tolist()) == {3, 4, 5, 6, 7}


def test_the_agent_explores_less_and_less_and_its_target_lags(tmp_path):
    cohort = find_cohort(make_site(tmp_path, [1]), TISSUE)
    workflow = Bundle.shipped("threshnet", "compact").having(cohort=cohort, epochs=1, steps=30).workflow()
    workflow.initialize()
    trainer, view = workflow.trainer, torch.rand(64, 1, NETWORK.view, NETWORK.view)

    def greedy_share():
        return (trainer.play(view)[:, -1] == trainer.network.choose(view)).float().mean()

    start = trainer.target.value.weight.clone()
    assert greedy_share() < 0.1
    trainer.run()
    assert greedy_share() > 0.7
    assert len(trainer.replay) == 30 * trainer.data_loader.batch_size
    assert not torch.equal(trainer.target.value.weight, start)
    assert not torch.equal(trainer.target.value.weight, trainer.network.value.weight)
