"""Detection of the processor, the GPUs and Keras's backend, and the settings that depend on them."""

import math
import os
import platform
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import keras

from satclf._cpu import read_cpu_info
from satclf.utils import InputError, emit_notice, format_count

# On JAX. A GPU needs large batches, and on a CPU small ones waste little on padding.
GPU_BATCH_PIXELS, CPU_BATCH_PIXELS = 1024 * 64 * 64, 16 * 64 * 64
MAX_DEVICE_BATCH_SIZE = 1024


def is_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def is_jax() -> bool:
    return bool(keras.backend.backend() == "jax")


def require_backend(operation: str, *names: str) -> None:
    if (name := keras.backend.backend()) not in names:
        raise InputError(f"{operation} does not run on Keras's {name} backend. Set KERAS_BACKEND={' or '.join(names)}.")


def has_gpu() -> bool:
    return bool(_get_gpu_details())


def get_device_batch_size(size: Sequence[int]) -> int:
    """Return the batch size for which JAX compiles a forward function of inputs of `size`."""
    pixel_count = GPU_BATCH_PIXELS if has_gpu() else CPU_BATCH_PIXELS
    return max(1, min(MAX_DEVICE_BATCH_SIZE, pixel_count // math.prod(size)))


def uses_bfloat16() -> bool:
    """Return whether training and bulk prediction use bfloat16, which is far slower than float32 if emulated."""
    precision = os.environ.get("SATCLF_PRECISION", "auto")
    if precision not in ("auto", "float32", "bfloat16"):
        raise InputError(f"SATCLF_PRECISION must be auto, float32 or bfloat16, but is {precision!r}.")
    return _has_native_bfloat16() if precision == "auto" else precision == "bfloat16"


def uses_xla() -> bool:
    """Return whether TensorFlow compiles with XLA. On a CPU it bypasses oneDNN, and older GPUs gain little."""
    return _has_compute_capability((7, 0))


def count_openvino_threads() -> int:
    """Return how many threads OpenVINO may use, or 0 where it does not replace TensorFlow: on a GPU, or off x86-64."""
    if not is_tensorflow() or has_gpu() or platform.machine().lower() not in ("x86_64", "amd64"):
        return 0
    import tensorflow as tf

    core_count = os.process_cpu_count() or 1
    return min(core_count, int(tf.config.threading.get_intra_op_parallelism_threads()) or core_count)


def describe_hardware() -> str:
    """Return the processor, the GPUs and the precision, for reports of timings."""
    match = re.search(r"model name\s*: (.+)", read_cpu_info())
    cpu_name = match[1] if match else platform.processor() or platform.machine()
    devices = [f"{format_count(os.process_cpu_count() or 1, 'core')} of {cpu_name}"]
    devices += [gpu.get("device_name", "a GPU") for gpu in _get_gpu_details()]
    return f"{', '.join(devices)}, in {'bfloat16' if uses_bfloat16() else 'float32'}{' on JAX' * is_jax()}"


def check_gpu_libraries() -> None:
    """Emit a notice if CUDA libraries are missing, since the command line suppresses TensorFlow's warning."""
    is_device_chosen = "CUDA_VISIBLE_DEVICES" in os.environ or (is_jax() and "JAX_PLATFORMS" in os.environ)
    has_device = any(Path("/dev").glob("nvidia[0-9]*")) and not is_device_chosen
    if has_device and is_jax() and not has_gpu():
        emit_notice("This machine has an NVIDIA GPU that JAX cannot use. Run: pip install 'jax[cuda13]'")
    elif has_device and is_tensorflow():
        import tensorflow as tf

        if not tf.config.list_physical_devices("GPU"):
            emit_notice("This machine has an NVIDIA GPU that TensorFlow cannot use. Install satclf's 'gpu' extra.")


def _get_gpu_details() -> list[dict[str, Any]]:
    """Return the `device_name` and any `compute_capability` of each GPU in use. JAX uses only the first."""
    if is_jax():
        import jax

        return [_describe_jax_gpu(device) for device in jax.local_devices()[:1] if device.platform == "gpu"]
    if not is_tensorflow():
        return []
    import tensorflow as tf

    return list(map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")))


def _describe_jax_gpu(device: Any) -> dict[str, Any]:
    match = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))  # Only NVIDIA's match.
    return {
        "device_name": device.device_kind,
        "compute_capability": (int(match[1]), int(match[2])) if match else (0, 0),
    }


def _has_compute_capability(minimum: tuple[int, int]) -> bool:
    return bool(gpus := _get_gpu_details()) and all(gpu.get("compute_capability", (0, 0)) >= minimum for gpu in gpus)


def is_onednn_allowed() -> bool:
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() not in ("0", "false")  # As TensorFlow parses it.


@cache
def _has_native_bfloat16() -> bool:
    if has_gpu():
        return _has_compute_capability((8, 0))
    # TensorFlow uses a CPU's bfloat16 instructions only through oneDNN, which is enabled by default on Linux.
    if not is_tensorflow() or not is_onednn_allowed():
        return False
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    is_allowed = any(name in max_isa for name in ("DEFAULT", "ALL", "BF16", "FP16", "AMX", "AVX10"))
    return is_allowed and bool({"avx512_bf16", "amx_bf16"} & set(read_cpu_info().split()))
