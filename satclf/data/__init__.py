"""Reading, decoding, splitting and auditing chips. This package does not depend on models."""

from satclf.data.arrays import from_arrays
from satclf.data.auditing import Audit, audit
from satclf.data.chips import Chips
from satclf.data.loading import Source, as_chips, load
from satclf.data.split_files import read_lists, save_lists
from satclf.data.synthetic import synthetic

__all__ = [
    "Audit",
    "Chips",
    "Source",
    "as_chips",
    "audit",
    "from_arrays",
    "load",
    "read_lists",
    "save_lists",
    "synthetic",
]
