"""Importing Keras's backend quietly, in the commands that need it."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from satclf.utils import InputError, PathLike


def import_backend(model: PathLike = "") -> None:
    """Import TensorFlow, or JAX if KERAS_BACKEND selects it, unless `model` is an ONNX file."""
    is_jax = os.environ.get("KERAS_BACKEND") == "jax"
    if ("keras" if is_jax else "tensorflow") in sys.modules or os.fspath(model).lower().endswith(".onnx"):
        return
    gc.disable()  # The import creates millions of objects and no garbage.
    try:
        _import_jax() if is_jax else _import_without_logs()
    except ModuleNotFoundError as error:
        if error.name not in ("jax", "tensorflow"):
            raise
        raise InputError(
            f"Keras's backend, {error.name}, is not installed. Install it, or set KERAS_BACKEND to tensorflow or jax."
        ) from error
    finally:
        gc.freeze()
        gc.enable()


def _import_jax() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    with ThreadPoolExecutor(1) as executor:
        executor.submit(jax.devices)  # A GPU is initialised during the import. Any error recurs at its first use.
        from keras.src.utils import module_utils
    module_utils.tensorflow._available = False  # Keras would import it to save a model, which takes seconds.


def _import_without_logs() -> None:
    stderr_descriptor = os.dup(2)
    with open(os.devnull, "w") as null_stream:  # TensorFlow's first lines ignore the log level.
        os.dup2(null_stream.fileno(), 2)
    # TensorFlow imports JAX if it is installed, for a converter that satclf does not use.
    is_jax_hidden = sys.modules.setdefault("jax", None) is None  # type: ignore[arg-type]
    try:
        import tensorflow as tf
        from absl import logging
    finally:
        os.dup2(stderr_descriptor, 2)
        if is_jax_hidden:
            del sys.modules["jax"]
    tf.get_logger().setLevel("ERROR")
    logging.set_verbosity("error")
