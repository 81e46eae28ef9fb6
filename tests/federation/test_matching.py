from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpipeline.federation.strategies.alignment import Alignment, merge, select
from fedpipeline.federation.strategies.averaging import weighted_mean
from fedpipeline.federation.strategies.channel_assignment import match
from fedpipeline.networks import SUMNet

WIDTHS = [5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 4]  # all different, so that a wrong tie cannot fit
SLABS = torch.randn(4, 3, 64, 64, generator=torch.manual_seed(0))
every_option = pytest.mark.parametrize(
    "options", [{"batch_norm": norm, "transposed": up} for norm, up in product((False, True), repeat=2)], ids=str
)


def some_seeds(test):
    return settings(max_examples=4)(given(seed=st.integers(0, 10**6))(test))


def network(options, seed, widths=WIDTHS):
    torch.manual_seed(seed)
    built = SUMNet(channels=3, classes=2, widths=widths, stepped=slice(0, 1), **options)
    for module in built.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # as training would leave them
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
            torch.nn.init.normal_(module.bias, std=0.2)
    built(SLABS)
    return built.eval()


def permuted(original):
    alignment = Alignment.identity(original.layers, original.state_dict(), 1)
    alignment.places[0] = {group: torch.randperm(width) for group, width in alignment.widths.items()}
    return select(original.layers, original.state_dict(), alignment, 0)


@torch.no_grad()
def error(weights, original, options, widths=WIDTHS):
    """How far these weights' logits are from the original's, as a share of how much those vary."""
    other = network(options, 0, widths)
    other.load_state_dict(weights)
    expected = original.logits(SLABS)
    return (other.logits(SLABS) - expected).abs().mean() / expected.std((2, 3)).mean()


def test_unpooling_leaves_12_free_permutations_to_16_convolutions():
    unpooling, transposed = (network({"batch_norm": False, "transposed": up}, 0) for up in (False, True))
    assert (len(unpooling.layers[:-1]), len(unpooling.groups), len(transposed.groups)) == (16, 12, 21)


@every_option
@some_seeds
def test_a_random_permutation_leaves_the_output_unchanged(options, seed):
    original = network(options, seed)
    shuffled = permuted(original)
    assert not torch.equal(shuffled["head.weight"], original.head.weight) or not torch.equal(
        shuffled["encoder.4.1.0.weight"], original.encoder[4][1][0].weight
    )
    assert error(shuffled, original, options) < 1e-3


@every_option
@some_seeds
def test_matching_permuted_copies_gives_the_original_back(options, seed):
    original = network(options, seed)
    models = [original.state_dict(), permuted(original), permuted(original)]
    merged = merge(original.layers, dict(enumerate(models)), match(original.layers, models, grow=False))
    torch.testing.assert_close(merged, dict(original.state_dict()))


@every_option
@pytest.mark.parametrize("grow", [False, True])
@some_seeds
def test_the_matched_mean_predicts_like_the_original_and_the_plain_mean_does_not(options, grow, seed):
    original = network(options, seed)
    models = [permuted(original) for _ in range(3)]
    alignment = match(original.layers, models, grow=grow)
    merged = merge(original.layers, dict(enumerate(models)), alignment)
    assert error(merged, original, options, [alignment.widths[group] for group in original.groups]) < 1e-3
    assert error(weighted_mean(models, [1, 1, 1]), original, options) > 0.3


@every_option
def test_noisy_copies_are_matched_back(options):
    original = network(options, 0)
    models = [original.state_dict(), permuted(original)]
    noisy = [{k: v + 0.3 * v.std() * torch.randn_like(v) if v.ndim == 4 else v for k, v in m.items()} for m in models]
    merged = merge(original.layers, dict(enumerate(models)), match(original.layers, noisy, grow=False))
    torch.testing.assert_close(merged, dict(original.state_dict()))


def test_only_the_beta_bernoulli_form_grows_for_unrelated_networks():
    networks = [network({"batch_norm": False, "transposed": False}, seed) for seed in range(3)]
    fixed, grown = (match(networks[0].layers, [n.state_dict() for n in networks], grow=grow) for grow in (False, True))
    assert [fixed.widths[group] for group in networks[0].groups] == WIDTHS
    assert all(width < grown.widths[group] <= 3 * width for group, width in fixed.widths.items())
