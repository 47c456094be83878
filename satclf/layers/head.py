"""A model's last layer, which holds its task and its calibration."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import keras
import numpy as np
from keras import ops

from satclf.backend import Shape, Tensor, operations
from satclf.backend.logits import get_logits
from satclf.layers.normalisation import Float32Layer
from satclf.spec import FORMAT_VERSION, Calibration
from satclf.tasks import Task
from satclf.utils import InputError, check_format

# Only the directions of greatest variance are kept, since a full covariance could be larger than the network.
MAX_DIRECTION_COUNT, MAX_DIRECTION_WEIGHTS = 16, 12 * 1024


@keras.saving.register_keras_serializable("satclf")
class Head(Float32Layer):
    """Maps `[embedding, logits]` to one probability per class. A single logit gives `[1 - p, p]`.

    Args:
        classes: The class names, in the order of the probabilities.
        calibration: A `Calibration`, as JSON.
        single_output: Output only the second of two probabilities, as `binary_crossentropy` needs.
        tag_thresholds: The decision threshold of each tag. With them, each output is a sigmoid.
        digest: As in `ModelSpec`.
        format_version: The layout of the saved model. One that is newer than this release is refused.
    """

    def __init__(
        self,
        classes: Sequence[str],
        calibration: str | None = None,
        format_version: int = FORMAT_VERSION,
        single_output: bool = False,
        digest: str = "",
        tag_thresholds: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        check_format("This model", format_version, FORMAT_VERSION)
        super().__init__(**kwargs)
        self.task, self.single_output, self.digest = Task.restore(classes, tag_thresholds), single_output, digest
        self.calibration = Calibration(**json.loads(calibration)) if calibration else None

    def build(self, input_shape: Sequence[Shape]) -> None:
        feature_count, logit_count, class_count = input_shape[0][-1], input_shape[1][-1], len(self.task.classes)
        if max(logit_count, 2) != class_count:
            raise InputError(f"The network has {logit_count} outputs, but there are {class_count} classes.")
        self.offsets = self.add_constant_weight("offsets", (class_count,), 0)  # They balance the classes.
        self.temperature = self.add_constant_weight("temperature", (), 1)
        self.centroids = self.add_constant_weight("centroids", (class_count, feature_count), 0)
        self.scales = self.add_constant_weight("scales", (feature_count,), 0)
        direction_count = max(1, min(MAX_DIRECTION_COUNT, MAX_DIRECTION_WEIGHTS // feature_count))
        self.directions = self.add_constant_weight("directions", (feature_count, direction_count), 0)

    def call(self, inputs: Sequence[Tensor], training: bool = False) -> Tensor:
        logits = expand_binary_logit(inputs[1])
        logits = logits if training else (logits + self.offsets) / self.temperature
        if self.single_output:
            return keras.activations.sigmoid(logits[:, 1:] - logits[:, :1])
        return keras.activations.get(self.task.activation)(logits)

    def compute_novelty(self, embedding: Tensor, probabilities: Tensor) -> Tensor:
        """Return the Mahalanobis distance from the predicted class's centroid. Above 1 is out of distribution."""
        if isinstance(embedding, np.ndarray):
            return operations.fuse_function(self._compute_distance, self.variables)(embedding, probabilities)
        return self._compute_distance(embedding, probabilities)

    def _compute_distance(self, embedding: Tensor, probabilities: Tensor) -> Tensor:
        # With the chips along the last axis, reductions are fast for a million pixels of a few classes too.
        embedding, probabilities = ops.transpose(ops.cast(embedding, "float32")), ops.transpose(probabilities)
        is_maximum = ops.cast(probabilities >= ops.max(probabilities, axis=0), "float32")  # argmax does not export.
        centroids = ops.matmul(ops.transpose(self.centroids), is_maximum / ops.sum(is_maximum, axis=0))
        direction = embedding * ops.rsqrt(ops.sum(embedding * embedding, axis=0) + 1e-12)
        residual = (direction - centroids) * ops.expand_dims(self.scales, 1)
        projection = ops.matmul(ops.transpose(self.directions), residual)
        return ops.sqrt(ops.relu(ops.sum(residual * residual, axis=0) - ops.sum(projection * projection, axis=0)))

    def set_task(self, task: Task, calibration: Calibration | None) -> None:
        """Replace the task and the calibration. Without a calibration, the novelty is 0."""
        self.task, self.calibration = task, calibration
        self.temperature.assign(calibration.temperature if calibration else 1.0)
        if calibration is None:
            self.scales.assign(np.zeros(self.scales.shape, "float32"))

    def set_novelty_weights(self, centroids: np.ndarray, scales: np.ndarray, directions: np.ndarray) -> None:
        for weight, values in ((self.centroids, centroids), (self.scales, scales), (self.directions, directions)):
            weight.assign(np.asarray(values, "float32"))

    def compute_output_spec(self, inputs: Sequence[Tensor], training: bool = False) -> Tensor:
        return keras.KerasTensor((inputs[1].shape[0], 1 if self.single_output else len(self.task.classes)), "float32")

    def get_config(self) -> dict[str, Any]:
        config = {
            "classes": list(self.task.classes),
            "calibration": self.calibration and json.dumps(asdict(self.calibration)),
            "digest": self.digest,
            "tag_thresholds": self.task.thresholds and list(self.task.thresholds),
        }
        return {**super().get_config(), **config, "format_version": FORMAT_VERSION, "single_output": self.single_output}


@keras.saving.register_keras_serializable("satclf")
class Logits(Float32Layer):
    """Inverts the softmax or sigmoid that ends a network, so that a `Head` can follow it."""

    def call(self, inputs: Tensor) -> Tensor:
        if (logits := get_logits(inputs)) is not None:
            return logits
        probabilities = ops.cast(inputs, "float32")
        logits = ops.log(probabilities + 1e-30)
        return logits - ops.log(1 - probabilities + 1e-30) if inputs.shape[-1] == 1 or self._is_sigmoid() else logits

    def _is_sigmoid(self) -> bool:
        return bool(self._inbound_nodes) and ends_in_sigmoid(self._inbound_nodes[0].parent_nodes[0].operation)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def ends_in_sigmoid(layer: keras.Layer) -> bool:
    while isinstance(layer, keras.Model) and layer.layers:
        layer = layer.layers[-1]
    return getattr(layer, "activation", None) is keras.activations.sigmoid


def expand_binary_logit(logits: Tensor) -> Tensor:
    """Return one float32 logit per class: the softmax of `[0, z]` is the sigmoid of `z`."""
    logits = ops.cast(logits, "float32")
    return ops.concatenate([ops.zeros_like(logits), logits], axis=-1) if logits.shape[-1] == 1 else logits


def expand_binary_output(outputs: Tensor) -> Tensor:
    """Return one probability per class, from the outputs of a `Head`."""
    if outputs.shape[-1] > 1:
        return outputs
    if (logits := get_logits(outputs)) is not None:
        return keras.activations.softmax(expand_binary_logit(logits))
    return ops.concatenate([1 - outputs, outputs], axis=-1)
