"""Training with what earlier releases stored. MONAI builds their configs, and the result is migrated."""

from monai.transforms import Compose, Transform
from torch import nn

from fedpipeline.networks import Refiner
from fedpipeline.tasks import TISSUE
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.transforms.patches import Observed, RandSliced
from fedpipeline.training.transforms.whole_scans import Item
from fedpipeline.training.weights import load_weights


class RandPatchd(Transform):
    """Up to 0.3.0, configs listed this to cut a patch from a whole slice. `migrated` hands its size to `RandSliced`."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(self, data: Item) -> Item:
        raise TypeError("RandPatchd only stands in stored configs. Give RandSliced a `patch` instead.")


def ibsr_network(name: str) -> nn.Module:
    """A bundle's network with the weights that were shipped up to 0.4.0, from which stored runs and kits may start."""
    bundle = Bundle.shipped("refiner", "compact", TISSUE.name)
    refiner = load_weights(bundle.network(), bundle.root / "models/tissue.pt")
    assert isinstance(refiner, Refiner)
    return refiner if name == "refiner" else refiner.threshnet


def migrated(transform: Compose) -> Compose:
    """The transforms in today's order: the patch is cut first, and ThreshNet sees the slice before it is augmented."""
    sliced, *others = transform.transforms
    if not (patch := next((each for each in others if isinstance(each, RandPatchd)), None)):
        return transform
    assert isinstance(sliced, RandSliced)
    sliced.patch = patch.size
    others.remove(patch)
    return Compose([sliced, *sorted(others, key=lambda each: not isinstance(each, Observed))])
