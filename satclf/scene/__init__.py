"""Running a model over whole scenes, and assessing maps."""

from satclf.scene.assessment import assess_map
from satclf.scene.assessment_report import Assessment
from satclf.scene.batch import MapBatch, classify_many
from satclf.scene.classification import classify
from satclf.scene.detection import find
from satclf.scene.map_files import Map
from satclf.scene.sampling import sample_points

__all__ = ["Assessment", "Map", "MapBatch", "assess_map", "classify", "classify_many", "find", "sample_points"]
