"""Transforms, losses and trainers. Stored bundle configs name them by these paths, so the paths stay."""

from fedpipeline.migration import stored_task as Task
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.training.entry_points import cohort_in, evaluate_stored, plan_from_data, report, scans_in, train_alone
from fedpipeline.training.hardware import best_device, place
from fedpipeline.training.loading import SliceLoader
from fedpipeline.training.losses import CascadeDiceLoss, CascadePSPLoss, CascadeStructureLoss, ManyClassLoss
from fedpipeline.training.migration import RandPatchd
from fedpipeline.training.muon import Muon
from fedpipeline.training.running_config import bundle_root
from fedpipeline.training.trainers.adversarial import AdversarialTrainer
from fedpipeline.training.trainers.cascade import CascadeTrainer
from fedpipeline.training.trainers.dqn import DQNTrainer
from fedpipeline.training.trainers.rewards import Episoded
from fedpipeline.training.trainers.supervised import LogitsTrainer
from fedpipeline.training.transforms.patches import Observed, RandSliced, RandTurnd, RandWarpd
from fedpipeline.training.transforms.scanner_effects import RandScannerd
from fedpipeline.training.transforms.whole_scans import Conformd, LoadSubjectd, PlaneInferer, Restored, SaveMaskd
from fedpipeline.training.validation import BestThresholds, ClassScores, ScanEvaluator, WholeLesion
from fedpipeline.training.weights import StrictCheckpointLoader, load_threshnet, load_weights

__all__ = [
    "AdversarialTrainer",
    "BestThresholds",
    "CascadeDiceLoss",
    "CascadePSPLoss",
    "CascadeStructureLoss",
    "CascadeTrainer",
    "ClassScores",
    "Conformd",
    "DQNTrainer",
    "Episoded",
    "LoadSubjectd",
    "LogitsTrainer",
    "ManyClassLoss",
    "Muon",
    "Observed",
    "PlaneInferer",
    "RandPatchd",
    "RandScannerd",
    "RandSliced",
    "RandTurnd",
    "RandWarpd",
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
    "evaluate_stored",
    "load_threshnet",
    "load_weights",
    "place",
    "plan_from_data",
    "report",
    "scans_in",
    "train_alone",
]
