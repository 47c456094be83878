"""Model export to ONNX, LiteRT and SavedModel."""

from satclf.deploy.exporting import Exported, export

__all__ = ["Exported", "export"]
