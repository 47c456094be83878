"""The training recipes. Each maps a `Workload` to a `Plan`, whose field names checkpoints store."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import keras

from satclf.backend.optimisers import ConvMuon, FusedAdam
from satclf.data.orientation import Augment
from satclf.utils import InputError

MIN_CONTINUATION_FRACTION = 0.4  # Of the epochs, however few of the chips are new.


@dataclass(frozen=True)
class Workload:
    """What a recipe adapts its plan to."""

    chip_count: int
    is_fine_tuning: bool = False
    is_multilabel: bool = False
    is_stream: bool = False
    known_fraction: float = 0  # Of the chips: those that the model has learned already, with the same classes.


@dataclass(frozen=True)
class Plan:
    epochs: int
    batch_size: int
    learning_rate: float
    optimiser: Callable[[float, int], Any]  # Its arguments are the learning rate and the step count.
    label_smoothing: float = 0.1
    augment: Augment = True
    balance: bool = False
    focus: float = 0  # An uncertain chip is sampled up to `1 + focus` times as often as a confident one.
    segment_count: int = 1  # How many times an epoch's chips are sampled.
    standardise: bool = True  # Scale by the training statistics. If False, 8-bit values are divided by 255.
    restore_best: bool = False

    def adopt_checkpoint(self, run: Mapping[str, str]) -> Plan:
        """Take the length and the sampling of a checkpoint's `run`, which another release may have planned."""
        names = ("epochs", "focus", "segment_count")
        return replace(self, **{name: json.loads(run[name]) for name in names})


def create_adam_plan(workload: Workload) -> Plan:
    """Follow the xView card: Adam at 0.001 with label smoothing, and the best of 50 epochs by validation accuracy."""
    return Plan(50, 64, 0.001, lambda learning_rate, _: FusedAdam(learning_rate), restore_best=True)


def create_rmsprop_plan(workload: Workload) -> Plan:
    """Follow the ship tutorial: RMSprop on plain cross-entropy for 10 epochs, with pixels divided by 255."""

    def create_optimiser(rate: float, step_count: int) -> keras.optimizers.RMSprop:
        # tf.keras added its epsilon of 1e-7 after the square root. Keras 3 adds it before, which damps small
        # gradients. At a constant rate the final weights are noisy, so the last 5% of the steps are averaged.
        return keras.optimizers.RMSprop(rate, epsilon=1e-14, use_ema=True, ema_momentum=max(0.0, 1 - 20 / step_count))

    return Plan(10, 32, 0.001, create_optimiser, label_smoothing=0, augment=False, standardise=False)


def create_fast_plan(workload: Workload) -> Plan:
    """Use Muon for kernels and Adam for other weights, with label smoothing, a warm-up and a linear decay."""
    chip_count, is_fine_tuning = workload.chip_count, workload.is_fine_tuning
    # Smaller sets get more epochs, but fewer samples in total.
    epochs = min(100, math.ceil((140 if is_fine_tuning else 480) / chip_count**0.4))
    # Large batches amortise the optimiser's cost, but small sets need more steps.
    batch_size = min(64, max(16, 2 ** round(math.log2(chip_count) / 2)))
    # An update is up to 4% of a kernel's norm, or 1% if pretrained, to preserve its features. A pretrained model's
    # new classifier and batch norms need a higher learning rate, since its run is short.
    learning_rate, kernel_ratio = (0.008, 1.5) if is_fine_tuning else (0.003, 14)

    def create_optimiser(peak_rate: float, step_count: int) -> ConvMuon:
        return ConvMuon(WarmupLinearDecay(peak_rate, step_count), kernel_ratio)

    plan = Plan(epochs, batch_size, learning_rate, create_optimiser, balance=True, focus=4)
    if is_fine_tuning and not (workload.is_multilabel or workload.is_stream):
        plan = _shorten_fine_tuning(plan, chip_count)
    return replace(plan, epochs=math.ceil(plan.epochs * max(MIN_CONTINUATION_FRACTION, 1 - workload.known_fraction)))


def _shorten_fine_tuning(plan: Plan, chip_count: int) -> Plan:
    """Spend fewer steps on a large set, and more of them on the chips that are still uncertain.

    A pretrained model learns most chips in a fraction of an epoch, so the uncertainties are refreshed within it.
    """
    epochs = min(plan.epochs, math.ceil(250 / math.sqrt(chip_count)))
    segment_count = min(4, max(1, chip_count // 4000))
    return replace(plan, epochs=epochs, segment_count=segment_count, focus=12 if segment_count > 1 else plan.focus)


# Epochs of 100 steps of scikit-learn's Adam. `balance` samples by the inverse square root of each class's count.
PIXEL_PLAN = Plan(15, 256, 0.008, lambda *_: None, augment=False, balance=True)


@dataclass
class WarmupLinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up to `peak_rate` over the first 5% of the steps, then a linear decay to 0."""

    peak_rate: float
    step_count: int

    def __call__(self, step: Any) -> Any:
        step, warmup_steps = keras.ops.cast(step, "float32"), 0.05 * self.step_count
        warmup, decay = (step + 1) / warmup_steps, (self.step_count - step) / (self.step_count - warmup_steps)
        return self.peak_rate * keras.ops.clip(keras.ops.minimum(warmup, decay), 0, 1)

    def get_config(self) -> dict[str, Any]:
        return asdict(self)


RECIPES = {"fast": create_fast_plan, "adam": create_adam_plan, "rmsprop": create_rmsprop_plan}


def create_plan(recipe: str, workload: Workload) -> Plan:
    if recipe not in RECIPES:
        raise InputError(f"There is no recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
    plan = RECIPES[recipe](workload)
    # With many tags nearly every chip is uncertain, and smoothing blurs the ranking of the rare ones.
    return replace(plan, label_smoothing=0, focus=0) if workload.is_multilabel else plan
