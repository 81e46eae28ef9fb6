"""The networks. Stored bundle configs name them by these paths."""

from fedpipeline.networks.refiner import Refiner
from fedpipeline.networks.sumnet import SUMNet
from fedpipeline.networks.threshnet import ThreshNet
from fedpipeline.networks.unet import UNet

__all__ = ["Refiner", "SUMNet", "ThreshNet", "UNet"]
