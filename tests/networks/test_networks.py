import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from fedpipeline.networks.export import export_onnx
from fedpipeline.networks.refiner import PyramidPooling
from fedpipeline.networks.sumnet import unpool
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.training.bundle import Bundle


@pytest.mark.parametrize(("name", "published"), [("threshnet", 5.4e6), ("refiner", 8.6e6), ("sumnet_fantom", 23.86e6)])
def test_paper_networks_have_the_published_size(name, published):
    network = Bundle.shipped(name, "paper").network()
    assert sum(p.numel() for p in network.parameters() if p.requires_grad) == pytest.approx(published, rel=0.03)


def test_paper_thresholds_follow_algorithm_1():
    network = Bundle.shipped("threshnet", "paper").network()
    slices = 3 * torch.rand(1, 1, 64, 64, generator=torch.manual_seed(0))
    peak = slices.max()
    lower, upper = (peak / 2 + level * (peak / 2) / 50 for level in (10, 40))
    mask = network.threshold(slices / network.observe(slices)[1], torch.tensor([[[10, 39]]]))
    assert torch.equal(mask.bool(), (slices >= lower) & (slices < upper))


@pytest.mark.parametrize("preset", ["compact", "paper"])
def test_each_pass_of_the_cascade_feeds_the_next(preset):
    bundle = Bundle.shipped("refiner", preset)
    network, classes = bundle.network(), len(bundle.config("train")["classes"])
    outputs = network.cascade(torch.rand(2, 8 if preset == "compact" else 1, 48, 32), torch.rand(2, classes, 48, 32))
    assert [48 // output.shape[2] for output in outputs] == [8, 8, 4, 8, 4, 1]
    assert all(gradient.any() for gradient in torch.autograd.grad(outputs[-1].square().sum(), outputs[:3]))


def test_pyramid_pooling_matches_adaptive_pooling():
    pyramid, x = PyramidPooling(5), torch.rand(2, 5, 12, 18)
    expected = x + sum(
        F.interpolate(torch.einsum("nchw,cd->ndhw", F.adaptive_avg_pool2d(x, bins), weight).relu(), (12, 18))
        for bins, weight in zip((1, 2, 3, 6), pyramid.weight, strict=True)
    )
    torch.testing.assert_close(pyramid(x), expected)


@pytest.mark.parametrize("name", ["threshnet", "refiner"])
@pytest.mark.parametrize("size", [(1, 8, 16), (5, 40, 56), (2, 200, 136)])
def test_onnx_matches_torch_at_sizes_other_than_the_exports(run, name, size):
    root = run.path / "bundles" / name
    network = Bundle(root).network().eval()
    network.load_state_dict(torch.load(root / "models/model.pt"))
    slabs = torch.rand(size[0], 8 if name == "refiner" else 1, *size[1:], generator=torch.manual_seed(0))
    exported = onnxruntime.InferenceSession(root / "models/model.onnx").run(None, {"image": slabs.numpy()})[0]
    np.testing.assert_allclose(exported, network(slabs).detach(), atol=1e-4)


def test_unpooling_matches_torchs():
    x, indices = F.max_pool2d(torch.rand(2, 3, 8, 12), 2, return_indices=True)
    assert torch.equal(unpool(x, indices), F.max_unpool2d(x, indices, 2))


@pytest.mark.parametrize(("name", "transposed"), [("sumnet_fantom", False), ("sumnet_fantom", True), ("unet", None)])
def test_an_untrained_network_in_onnx_matches_torch_at_other_sizes(tmp_path, name, transposed):
    bundle = Bundle.shipped(name, "compact").having(transposed=transposed)
    network, slicing = bundle.network(), Slicing.of(bundle.config("inference"))
    export_onnx(network, slicing, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count, height, width in ((1, 32, 32), (2, 96, 64)):
        slabs = torch.randn(count, slicing.channels, height, width, generator=torch.manual_seed(0))
        np.testing.assert_allclose(session.run(None, {"image": slabs.numpy()})[0], network(slabs).detach(), atol=1e-4)
