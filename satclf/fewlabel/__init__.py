"""Training from few labels, learning-curve studies and active learning."""

from satclf.fewlabel.active_learning import suggest
from satclf.fewlabel.classical import CLASSIFIERS, ColourStatistics, VisualWords
from satclf.fewlabel.learning_curve import study
from satclf.fewlabel.methods import METHODS, Setting
from satclf.fewlabel.probes import probe
from satclf.fewlabel.self_training import fit, run
from satclf.fewlabel.study_results import Study

__all__ = [
    "CLASSIFIERS",
    "METHODS",
    "ColourStatistics",
    "Setting",
    "Study",
    "VisualWords",
    "fit",
    "probe",
    "run",
    "study",
    "suggest",
]
