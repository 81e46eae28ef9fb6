from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedpipeline.federation.messages import Reply
from fedpipeline.federation.strategies.averaging import FedAvg, State, TrimmedMean, weighted_mean

COUNTS = st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 5000)), min_size=1, max_size=6)
STATE = State(models={"first": {"w": torch.zeros(4)}, "second": {"w": torch.zeros(4)}})


@given(COUNTS, st.randoms())
def test_each_model_is_averaged_by_its_own_counts_in_any_order_of_replies(counts, random):
    values = torch.randn(len(counts), 2, 4, generator=torch.manual_seed(len(counts)))
    updates = [
        (f"site{i}", Reply(models={"first": {"w": a}, "second": {"w": b}}, samples={"first": m, "second": n}))
        for i, ((a, b), (m, n)) in enumerate(zip(values, counts, strict=True))
    ]
    mean, shuffled = (
        FedAvg().aggregate(STATE, dict(u)).models for u in (updates, random.sample(updates, len(updates)))
    )
    for index, name in enumerate(mean):
        expected = np.average(values[:, index], axis=0, weights=np.array(counts)[:, index])
        np.testing.assert_allclose(mean[name]["w"], expected, atol=1e-6)
        assert torch.equal(mean[name]["w"], shuffled[name]["w"])


def test_counters_stay_whole_numbers():
    mean = weighted_mean([{"n": torch.tensor(40)}] * 3, [1, 1, 1])["n"]
    assert (mean.dtype, mean) == (torch.int64, 40)


def test_the_mean_needs_only_sums_and_scaling():
    @dataclass
    class Sealed:
        hidden: float

        def __add__(self, other):
            return Sealed(self.hidden + other.hidden)

        def __mul__(self, factor):
            return Sealed(self.hidden * factor)

    assert weighted_mean([{"w": Sealed(4)}, {"w": Sealed(8)}], [3, 1]) == {"w": Sealed(5)}


@pytest.mark.parametrize(
    ("value", "samples", "cause"),
    [(torch.full((4,), torch.nan), 1, "not finite"), (torch.ones(5), 1, "shapes"), (torch.ones(4), 10**12, "absurd")],
)
def test_a_bad_update_is_objected_to(value, samples, cause):
    reply = Reply(models=STATE.models | {"second": {"w": value}}, samples={"first": 1, "second": samples})
    assert cause in FedAvg().objection(FedAvg().request(STATE, "site"), reply)


@given(st.integers(3, 12), st.floats(0.01, 0.49), st.integers(0, 99))
def test_the_robust_means_are_scipys_and_one_bad_site_cannot_steer_them(count, trim, seed):
    values = np.random.default_rng(seed).normal(size=(count, 5))
    values[0] = 1e6
    updates = {str(n): Reply(models={"m": {"w": torch.tensor(row)}}) for n, row in enumerate(values)}
    median, trimmed = (
        TrimmedMean(trim=share).aggregate(State(models=updates["0"].models), updates).models["m"]["w"].numpy()
        for share in (0.5, trim)
    )
    np.testing.assert_allclose(median, np.median(values, 0))
    np.testing.assert_allclose(trimmed, stats.trim_mean(values, max(trim, 1.01 / count)))
    assert (trimmed <= values[1:].max(0)).all()
