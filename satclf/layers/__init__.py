"""Registered Keras layers. They work in any model, with plain `model.fit`, on any backend."""

from satclf.layers.blocks import BottleneckBlock, InceptionModule, ResidualBlock, Stem
from satclf.layers.conv import ConvBlock
from satclf.layers.convnext import ConvNeXtBlock
from satclf.layers.head import Head, Logits
from satclf.layers.normalisation import Normalise
from satclf.layers.pixel import PixelFeatures, PixelRows

__all__ = [
    "BottleneckBlock",
    "ConvBlock",
    "ConvNeXtBlock",
    "Head",
    "InceptionModule",
    "Logits",
    "Normalise",
    "PixelFeatures",
    "PixelRows",
    "ResidualBlock",
    "Stem",
]
