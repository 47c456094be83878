"""What satclf must know about the processor before TensorFlow is imported."""

import os
import sys
from pathlib import Path

CPU_INFO_PATH = Path("/proc/cpuinfo")


def read_cpu_info() -> str:
    """Return Linux's description of the processor, which is empty on other systems."""
    return CPU_INFO_PATH.read_text() if CPU_INFO_PATH.exists() else ""


def enable_onednn() -> None:
    """Enable oneDNN on AVX-512 without VNNI, where TensorFlow's default leaves it off and training is slower.

    TensorFlow reads the variable once, during its import.
    """
    if "tensorflow" not in sys.modules and "avx512bw" in (info := read_cpu_info()) and "avx512_vnni" not in info:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
