"""Training with the configs that earlier releases stored. MONAI builds them, and the result is migrated."""

from monai.transforms import Compose, Transform

from fedpipeline.training.transforms.patches import Observed, RandSliced
from fedpipeline.training.transforms.whole_scans import Item


class RandPatchd(Transform):
    """Up to 0.3.0, configs listed this to cut a patch from a whole slice. `migrated` hands its size to `RandSliced`."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(self, data: Item) -> Item:
        raise TypeError("RandPatchd only stands in stored configs. Give RandSliced a `patch` instead.")


def migrated(transform: Compose) -> Compose:
    """The transforms in today's order: the patch is cut first, and ThreshNet sees the slice before it is augmented."""
    sliced, *others = transform.transforms
    if not (patch := next((each for each in others if isinstance(each, RandPatchd)), None)):
        return transform
    assert isinstance(sliced, RandSliced)
    sliced.patch = patch.size
    others.remove(patch)
    return Compose([sliced, *sorted(others, key=lambda each: not isinstance(each, Observed))])
