"""Training on several devices and machines, which needs TensorFlow. On JAX the strategy is None."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from satclf.backend import hardware
from satclf.utils import InputError, TrainingFailed, emit_notice

if hardware.is_tensorflow():
    import tensorflow as tf

type Strategy = Any  # A `tf.distribute.Strategy`, or None.


def default_strategy() -> Strategy:
    """Return a strategy for the workers in TF_CONFIG, or else for the local GPUs, or else for the single device.

    With TF_CONFIG, call it first: TensorFlow joins a cluster only before its first operation. On JAX it is None.

    >>> strategy = satclf.train.default_strategy()
    """
    if not hardware.is_tensorflow():
        if "cluster" in os.environ.get("TF_CONFIG", ""):
            hardware.require_backend("Training on the cluster in TF_CONFIG", "tensorflow")
        return None
    strategy = None if tf.distribute.has_strategy() else _create_strategy(os.environ.get("TF_CONFIG", ""))
    return strategy or tf.distribute.get_strategy()


@cache
def _create_strategy(tf_config: str) -> Strategy:
    try:
        if _is_evaluator(tf_config):
            emit_notice("TF_CONFIG makes this task an evaluator, so it trains alone and writes no run directory.")
        elif tf_config and json.loads(tf_config).get("cluster"):
            return tf.distribute.MultiWorkerMirroredStrategy()
    except (ValueError, AttributeError) as error:
        raise InputError(f"TF_CONFIG does not describe a cluster ({error}).") from error
    except RuntimeError as error:
        raise InputError(
            "TF_CONFIG is set, but TensorFlow is already initialised without the cluster. "
            "Call satclf.train.default_strategy() before you read chips or build a model."
        ) from error
    return tf.distribute.MirroredStrategy() if len(tf.config.get_visible_devices("GPU")) > 1 else None


def count_replicas(strategy: Strategy) -> int:
    return int(strategy.num_replicas_in_sync) if strategy else 1


def is_distributed(strategy: Strategy) -> bool:
    """Return whether variables must be created in the strategy's scope."""
    return bool(strategy) and (tf.distribute.has_strategy() or strategy is not tf.distribute.get_strategy())


def has_workers(strategy: Strategy) -> bool:
    return bool(strategy) and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_chief(strategy: Strategy) -> bool:
    """Return whether this process writes the run directory."""
    if _is_evaluator(os.environ.get("TF_CONFIG", "")):  # TensorFlow treats one as a chief of its own.
        return False
    return not has_workers(strategy) or bool(strategy.extended.should_checkpoint)


def _is_evaluator(tf_config: str) -> bool:
    return bool(json.loads(tf_config or "{}").get("task", {}).get("type") == "evaluator")


@contextmanager
def wrap_worker_errors() -> Iterator[None]:
    if not hardware.is_tensorflow():
        yield
        return
    try:
        yield
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        message = "A worker disconnected or rejected the run: see its output. Restart all workers to resume."
        raise TrainingFailed(message) from error


@wrap_worker_errors()
def broadcast_from_chief(strategy: Strategy, content: bytes) -> bytes:
    """Return the chief's `content` on every worker, without a shared file system."""
    if not has_workers(strategy):
        return content

    def broadcast_array(values: np.ndarray) -> np.ndarray:
        per_replica = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(values * (context.replica_id_in_sync_group == 0))
        )
        return np.asarray(strategy.reduce("sum", per_replica, axis=None))

    (length,) = broadcast_array(np.array([len(content)]))
    words = np.frombuffer(content[:length].ljust(8 * (length // 8 + 1), b"\0"), "int64")
    return broadcast_array(words).tobytes()[:length]
