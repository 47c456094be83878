"""Model evaluation: metrics, reports, calibration, drift and diagnostics."""

from satclf.eval.calibration import calibrate
from satclf.eval.comparison import compare
from satclf.eval.diagnostics import grad_cam, label_errors
from satclf.eval.evaluation import drift, evaluate, robustness, score
from satclf.eval.report import Report

__all__ = ["Report", "calibrate", "compare", "drift", "evaluate", "grad_cam", "label_errors", "robustness", "score"]
