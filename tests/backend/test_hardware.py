from pathlib import Path

import pytest
import tensorflow as tf

from satclf import Notice
from satclf.backend import hardware


def test_only_a_variable_that_tensorflow_reads_silences_its_gpu_notice(monkeypatch):
    monkeypatch.setattr(Path, "glob", lambda *_: iter([Path("nvidia0")]))
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.warns(Notice, match="TensorFlow cannot use"):
        hardware.check_gpu_libraries()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hardware.check_gpu_libraries()  # Warnings are errors.
