"""Running a Keras model: traced, and for bulk work in bfloat16 or on OpenVINO."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from satclf.backend import Tensor, hardware
from satclf.backend.operations import compute_gradient_product, start_compilation, trace_function
from satclf.data import Chips
from satclf.inference.keras_forward import build_forward, get_serving_shape
from satclf.inference.openvino_conversion import OpenVinoConverter
from satclf.inference.predictor import ExecutionPlan, Forward, Predictor
from satclf.inference.screen import Screen
from satclf.layers.head import expand_binary_logit, expand_binary_output
from satclf.models.builder import get_boundary_layers, get_spec, is_satclf_model, wrap
from satclf.models.mixed_precision import clone_mixed_precision
from satclf.raster import Size

MIN_SALIENCY_CELLS = 4  # Across a heat map.
MAX_GPU_FEEDING_THREADS = 16


class _Traces:
    """A model's traced functions. They read its variables, so only a change of `constants` makes them stale."""

    def __init__(self, model: keras.Model, constants: object) -> None:
        self.model, self.constants = model, constants
        self.exact = trace_function(build_forward(model), get_serving_shape(model), model.variables)
        self.screens: dict[tuple[int, ...], Screen | None] = {}  # By chip shape.
        self.converter = OpenVinoConverter(model)

    @cached_property
    def mixed_precision(self) -> Forward:
        clone = clone_mixed_precision(self.model)
        if clone is self.model:
            return self.exact
        return trace_function(build_forward(clone), clone.input_shape, clone.variables)


class KerasPredictor(Predictor):
    """The traces are cached on the model, in an attribute that Keras neither tracks nor saves."""

    model: keras.Model

    def __init__(self, model: keras.Model) -> None:
        model = _wrap_plain_model(model)
        self.model, self.spec, self.name = model, get_spec(model), model.name
        constants = self.spec.input.nodata, self.spec.task.activation, hardware.uses_bfloat16()
        if getattr(vars(model).get("_satclf_traces"), "constants", None) != constants:
            vars(model)["_satclf_traces"] = _Traces(model, constants)
        self._traces: _Traces = vars(model)["_satclf_traces"]

    def _get_working_size(self, size: Size) -> Size:
        """Return the size at which the network processes an input of `size`."""
        zoom = self.model.layers[2]
        if zoom.name == "zoom" and isinstance(zoom, keras.layers.AveragePooling2D):
            return -(-size[0] // zoom.pool_size[0]), -(-size[1] // zoom.pool_size[1])
        return (zoom.height, zoom.width) if isinstance(zoom, keras.layers.Resizing) else size

    def get_batch_size(self, size: Size) -> int:
        if hardware.is_jax() and hardware.has_gpu():
            return hardware.get_device_batch_size(size)
        return super().get_batch_size(max(size, self._get_working_size(size)))

    def plan_execution(self, size: Size, job_pixel_count: int) -> ExecutionPlan:
        if self.spec.input.is_per_pixel and size == self.spec.input.size:
            return ExecutionPlan(self.get_forward())  # A map's sample of crops must not replace its tiles' conversion.
        if hardware.is_jax():
            return self._plan_jax_execution(size, job_pixel_count)
        plan = self._traces.converter.plan_execution(size, self._get_working_size(size), job_pixel_count)
        return plan or super().plan_execution(size, job_pixel_count)

    def _plan_jax_execution(self, size: Size, job_pixel_count: int) -> ExecutionPlan:
        plan = replace(
            super().plan_execution(size, job_pixel_count), batch_multiple=hardware.get_device_batch_size(size)
        )
        if not hardware.has_gpu():
            return plan
        if plan.is_reduced:
            self._compile_forwards(plan, size, job_pixel_count // math.prod(size))
        # Reading a batch and computing its pixel statistics takes a core longer than the network takes a GPU.
        return replace(plan, thread_count=min(os.process_cpu_count() or 1, MAX_GPU_FEEDING_THREADS))

    def _compile_forwards(self, plan: ExecutionPlan, size: Size, chip_count: int) -> None:
        for forward in (plan.forward, self.get_forward()):  # The second recomputes near ties.
            start_compilation(forward, (max(1, chip_count), *size, self.model.input_shape[-1]))

    def cast_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if hardware.is_jax() else super().cast_pixels(pixels)  # JAX casts them on the device.

    def start_compilation(self, chips: Chips) -> None:
        if hardware.is_jax():
            size = chips.shape[:2]
            self._compile_forwards(self.plan_execution(size, len(chips) * math.prod(size)), size, len(chips))

    def get_forward(self, is_bulk: bool = False) -> Forward:
        return self._traces.mixed_precision if is_bulk and not self.spec.input.is_per_pixel else self._traces.exact

    def get_screen(self) -> Screen | None:
        screens = self._traces.screens
        if self.spec.shape not in screens:
            screens[self.spec.shape] = Screen.create(self.model, self.spec.shape)
        return screens[self.spec.shape]

    @cached_property
    def _saliency_layer(self) -> keras.Layer | None:
        """The last feature map that is fine enough to show anything. A wrapped network hides its own."""
        layers = [layer for layer in self.model.layers[2:] if len(layer.output.shape) == 4]
        return max(
            reversed(layers),
            key=lambda layer: min(filter(None, (*layer.output.shape[1:3], MIN_SALIENCY_CELLS))),
            default=None,
        )

    def supports_saliency(self) -> bool:
        has_gradients = hardware.is_tensorflow() or hardware.is_jax()
        return has_gradients and not self.spec.input.is_per_pixel and self._saliency_layer is not None

    def compute_saliency(self, chips: Chips, class_index: int | None) -> np.ndarray:
        assert self._saliency_layer is not None
        batch_size = self.get_batch_size(chips.shape[:2])
        outputs = [get_boundary_layers(self.model)[1].input[1], self.model.outputs[0]]
        inner_model, ops = keras.Model(self.model.inputs[0], outputs), keras.ops

        def compute_evidence(pixels: Tensor, watch: Callable[[Tensor], Tensor]) -> Tensor:
            def call_layer(layer: keras.Layer, *args: Any, **kwargs: Any) -> Tensor:
                outputs = layer(*args, **kwargs)
                return watch(outputs) if layer is self._saliency_layer else outputs

            # Keras has no public way to intercept a tensor inside a model.
            logits, probabilities = inner_model._run_through_graph(pixels, call_fn=call_layer)
            logits = expand_binary_logit(logits)
            selected = ops.one_hot(
                ops.argmax(expand_binary_output(probabilities), axis=1) if class_index is None else class_index,
                logits.shape[1],
            )
            return ops.sum(selected * (logits - ops.mean(logits, axis=1, keepdims=True)))

        compute_product = trace_function(
            lambda pixels: compute_gradient_product(compute_evidence, pixels),
            self.model.input_shape,
            self.model.variables,
        )
        batches = (chips.values(slice(start, start + batch_size)) for start in range(0, len(chips), batch_size))
        return np.concatenate(
            [compute_product(batch.astype("float32")).sum(axis=-1, keepdims=True).clip(0) for batch in batches]
        )


def _wrap_plain_model(model: keras.Model) -> keras.Model:
    """Give a built image classifier that is not satclf's its raw inputs, with classes that are known by index."""
    is_plain = isinstance(model, keras.Model) and not is_satclf_model(model)
    if not is_plain or len(getattr(model, "input_shape", ())) != 4 or len(model.output_shape) != 2:
        return model
    if "_satclf_wrapper" not in vars(model):  # A closure hides the wrapper from Keras's saving, which walks attributes.
        wrapper = wrap(model, model.input_shape[1:], max(2, model.output_shape[-1]))
        vars(model)["_satclf_wrapper"] = lambda: wrapper
    return vars(model)["_satclf_wrapper"]()
