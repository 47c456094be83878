"""Training: `fit` trains a model, and `run` also splits the data and writes a report."""

from satclf.backend.optimisers import ConvMuon
from satclf.train.distributed import default_strategy
from satclf.train.fitting import Result, fit
from satclf.train.runs import cross_validate, run
from satclf.utils import TrainingFailed

__all__ = ["ConvMuon", "Result", "TrainingFailed", "cross_validate", "default_strategy", "fit", "run"]
