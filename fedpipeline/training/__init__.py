"""Transforms, losses and trainers. Stored bundle configs name them by these paths, so the paths stay."""

from fedpipeline.imaging.slices import Slicing
from fedpipeline.tasks import Task
from fedpipeline.training.adversarial import AdversarialTrainer
from fedpipeline.training.cascade import CascadeTrainer
from fedpipeline.training.dqn import DQNTrainer
from fedpipeline.training.hardware import best_device, place
from fedpipeline.training.loading import SliceLoader
from fedpipeline.training.losses import CascadeDiceLoss, CascadePSPLoss
from fedpipeline.training.muon import Muon
from fedpipeline.training.rewards import Episoded
from fedpipeline.training.scanners import RandScannerd
from fedpipeline.training.scans import Conformd, LoadSubjectd, PlaneInferer, Restored, SaveMaskd
from fedpipeline.training.slicing import Observed, RandPatchd, RandSliced, RandTurnd
from fedpipeline.training.standalone import bundle_root, cohort_in, report, scans_in, train_alone
from fedpipeline.training.validation import BestThresholds, ClassScores, ScanEvaluator, WholeLesion
from fedpipeline.training.weights import StrictCheckpointLoader, load_threshnet, load_weights

__all__ = [
    "AdversarialTrainer",
    "BestThresholds",
    "CascadeDiceLoss",
    "CascadePSPLoss",
    "CascadeTrainer",
    "ClassScores",
    "Conformd",
    "DQNTrainer",
    "Episoded",
    "LoadSubjectd",
    "Muon",
    "Observed",
    "PlaneInferer",
    "RandPatchd",
    "RandScannerd",
    "RandSliced",
    "RandTurnd",
    "Restored",
    "SaveMaskd",
    "ScanEvaluator",
    "SliceLoader",
    "Slicing",
    "StrictCheckpointLoader",
    "Task",
    "WholeLesion",
    "best_device",
    "bundle_root",
    "cohort_in",
    "load_threshnet",
    "load_weights",
    "place",
    "report",
    "scans_in",
    "train_alone",
]
