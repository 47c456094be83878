"""`fit`: from a model and chips to a trained model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import keras
import numpy as np
import pandas as pd

from satclf.backend import hardware
from satclf.data import Chips, as_chips
from satclf.data.orientation import Augment
from satclf.data.relisting import list_labelled_pixels
from satclf.eval.calibration import (
    REFERENCE_CHIP_COUNT,
    calibrate_predictions,
    check_precision,
    predict_reference,
    record_chips,
)
from satclf.inference import get_predictor
from satclf.inference.conforming import conform_labelled_chips
from satclf.models.builder import get_spec
from satclf.train import model_setup
from satclf.train.callbacks import CallbackRunner
from satclf.train.checkpoints import Checkpoint, Progress, describe_run, get_initial_digest, serialise_state
from satclf.train.continuation import (
    adapt_head,
    find_known_chips,
    hold_out_unseen_chips,
    is_saved_model,
    load_saved_model,
)
from satclf.train.distributed import (
    Strategy,
    broadcast_from_chief,
    count_replicas,
    default_strategy,
    has_workers,
    is_chief,
)
from satclf.train.inputs import TrainingInputs, resolve_inputs, resolve_training_chips
from satclf.train.linear_probe import initialise_classifier, needs_linear_probe
from satclf.train.loop import TrainingLoop
from satclf.train.pixel_fitting import fit_pixel_heads
from satclf.train.recipes import PIXEL_PLAN, Plan, Workload, create_plan
from satclf.train.resolution import choose_zoom
from satclf.train.run_directory import CHECKPOINT_FILE, RunDirectory
from satclf.train.trainer import Trainer
from satclf.utils import InputError, PathLike, TrainingFailed, defaults, emit_notice

MIN_COLLAPSE_STEPS = 20  # A shorter run that predicts one class is untrained, not collapsed.
COLLAPSE_CHIP_COUNT = 200  # Enough to detect a collapse.
LEARNING_RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


class Refinement(Protocol):
    """Further training of a model in place, before it is calibrated. Its `str` describes it in reports."""

    def __call__(self, model: keras.Model, train: Chips, config: FitConfig) -> None: ...

    def shorten(self, fraction: float) -> Refinement:
        """Return one that takes about `fraction` of the time."""


@dataclass(frozen=True)
class FitConfig:
    """The options of `fit`, which documents them."""

    recipe: str = "fast"
    epochs: int | None = None
    seed: int = 0
    batch_size: int | None = None
    learning_rate: float | None = None
    augment: Augment | None = None
    balance: bool | None = None
    calibrate: bool = True
    precision: float = defaults.PRECISION
    normalise: bool = False
    model_options: Mapping[str, Any] | None = None
    callbacks: Sequence[keras.callbacks.Callback] = ()
    strategy: Strategy = None
    verbose: bool = True
    refinement: Refinement | None = None  # `satclf.fewlabel` sets it.

    def __post_init__(self) -> None:
        hardware.require_backend("Training", "tensorflow", "jax")
        if self.strategy is not None:
            hardware.require_backend("Training with strategy=", "tensorflow")
        hardware.check_gpu_libraries()
        check_precision(self.precision)
        for name in ("epochs", "batch_size", "learning_rate"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name} must be above 0, but is {value}.")
        if self.recipe == "fast" and any(isinstance(callback, LEARNING_RATE_CALLBACKS) for callback in self.callbacks):
            raise InputError('recipe="fast" has its own schedule. To set the rate by a callback, pass recipe="adam".')
        object.__setattr__(self, "strategy", self.strategy or default_strategy())

    def override_plan(self, plan: Plan) -> Plan:
        names = ("epochs", "batch_size", "learning_rate", "augment", "balance")
        return replace(plan, **{name: getattr(self, name) for name in names if getattr(self, name) is not None})

    def create_plan(self, workload: Workload, run: Mapping[str, str] | None = None) -> Plan:
        """`run` describes the checkpoint to resume from."""
        plan, replica_count = create_plan(self.recipe, workload), count_replicas(self.strategy)
        plan = self.override_plan(plan.adopt_checkpoint(run) if run else plan)
        batch_size = replica_count * math.ceil(min(plan.batch_size, workload.chip_count) / replica_count)
        return replace(plan, batch_size=batch_size)


@dataclass
class Result:
    """What `fit` returns.

    Attributes:
        model: The trained model: float32, with no optimiser state.
        history: A row per epoch: `loss`, `accuracy`, `val_loss`, `val_accuracy`, `seconds`.
        plan: The recipe's settings for this run.
        train_chips: The training chip count.
        val_chips: The validation chip count.
        failure: A message if the model collapsed to one class, and otherwise None.
    """

    model: keras.Model
    history: pd.DataFrame
    plan: Plan
    train_chips: int
    val_chips: int
    failure: str | None = None


def fit(
    model: PathLike | keras.Model,
    train: Chips | Any,
    val: Chips | Any = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Result:
    """Train a model. A refused or failed run leaves it unchanged.

    Args:
        model: A name from `satclf.models`, or a Keras model, which is trained in place. A run directory, a model file
            or a shipped model's name is continued from, with a new head if the classes differ.
        train: `Chips`, an `(x, y)` pair, a `tf.data.Dataset` or a `keras.utils.PyDataset`. It sets the normalisation.
        val: The same, to validate each epoch and calibrate the model. By default a tenth of `train`, unless it streams.
        out: A directory for `model.keras` and `history.csv`. An interrupted run resumes from its checkpoint there.
        overwrite: Replace a finished model in `out`, and restart an interrupted run.

    Keyword Args:
        recipe: `"fast"` (the default), `"adam"` (the xView card's) or `"rmsprop"` (the ship tutorial's).
        epochs, batch_size, learning_rate: By default the recipe's. The batch size is over all replicas.
        augment: `True` for flips and quarter turns, `"mirror"` for photographs, `False` for none.
        balance: Predict as if the classes were equally common, which favours macro recall over accuracy.
        seed: Selects the order, the augmentation, dropout, and the initial weights of a model given by name.
        calibrate: False to hold no chips out, and leave the model without a temperature or a review threshold.
        precision: The target precision of the predictions that need no review: 0.95 by default.
        normalise: Standardise the pixels for a network that is not satclf's. It gets raw ones otherwise.
        model_options: Arguments for a model given by name, such as `pretrained`'s `backbone`.
        callbacks: Keras callbacks.
        strategy: A `tf.distribute` strategy, on TensorFlow. By default, `default_strategy()`.
        verbose: False to hide the progress bar.

    >>> train, val, _ = satclf.data.synthetic(10).split()
    >>> fit("compact", train, val, epochs=1, verbose=False).history.shape
    (1, 5)
    """
    config = FitConfig(**options)
    with RunDirectory(out if is_chief(config.strategy) else None, overwrite).acquire_lock(chips=train) as directory:
        result = train_model(model, train, val, config, directory)
        directory.finish_run(result.model, result.history)
    return result


def train_model(
    model: str | keras.Model, train: Chips, val: Chips | None, config: FitConfig, directory: RunDirectory
) -> Result:
    """Run `fit` in a directory that the caller has locked, and will finish."""
    if model_setup.is_pixel_model(model):
        return _train_pixel_model(model, train, val, config, directory)
    content = broadcast_from_chief(config.strategy, directory.read_checkpoint())
    source = directory.path / CHECKPOINT_FILE if directory.path else "The chief's checkpoint"
    checkpoint = Checkpoint(content, source) if content else None
    if is_saved := is_saved_model(model):
        model = load_saved_model(model, config.model_options)
        train, val = hold_out_unseen_chips(model, train, val, config.seed) if config.calibrate else (train, val)
    inputs = resolve_inputs(model, train, val, config.seed, config.calibrate)
    model_options, chosen_zoom = dict(config.model_options or {}), 1.0
    if model == "pretrained" and "zoom" not in model_options:
        # A checkpoint's choice stands. One from before satclf chose has none, and was not reduced.
        chosen_zoom = (
            float(checkpoint.run.get("chosen zoom", 1)) if checkpoint else choose_zoom(inputs.train, model_options)
        )
        if chosen_zoom < 1:
            model_options["zoom"] = chosen_zoom
            emit_notice(f"The model reduces the chips by {1 / chosen_zoom:.0f}. zoom=1 (--zoom 1) keeps their size.")
    with model_setup.use_seed(config.seed):
        model = adapt_head(model, inputs.train) if is_saved else model
        model = model_setup.resolve_model(model, inputs.train, config.normalise, model_options)
    with model_setup.restore_model(model, InputError, TrainingFailed):
        loop = _create_loop(model, inputs, config, directory, checkpoint, chosen_zoom)
        try:
            history = loop.run_epochs(config.verbose)
        except KeyboardInterrupt:
            loop.restore_best_weights()
            directory.unfinished_model = model
            raise
    train, val, plan = loop.trainer.sampler.chips, loop.val, loop.trainer.plan
    result = Result(model, history, plan, len(loop.trainer.sampler.labels), len(val or ()))
    directory.unfinished_model = model
    if config.refinement:
        config.refinement(model, train, config)
        loop.val_predictions = None
    predictor = get_predictor(model)
    record_chips(model, inputs.stream[1].fingerprints if inputs.stream else train, val)
    reference_count = REFERENCE_CHIP_COUNT if config.calibrate and val else COLLAPSE_CHIP_COUNT
    reference = predict_reference(model, train, loop.trainer.sampler.labels, reference_count)
    task = predictor.spec.task
    predicted_labels = np.unique(task.format_labels(task.decide(reference.predictions.probabilities)))
    if len(predicted_labels) == 1 and len(history) * loop.trainer.sampler.step_count >= MIN_COLLAPSE_STEPS:
        result.failure = (
            f"Training failed: the model collapsed, and predicts {predicted_labels[0] or 'no tag'} for every chip. "
            "Check the labels, or try a lower learning rate or more epochs."
        )
        emit_notice(result.failure)
    if config.calibrate and val:
        val_predictions = loop.val_predictions or predictor.predict_chips(val, embeddings=True)
        calibrate_predictions(model, reference, val_predictions, val, config.precision)
    return result


def _train_pixel_model(
    model: str | keras.Model, train: Any, val: Any, config: FitConfig, directory: RunDirectory
) -> Result:
    """Train from scratch on one device. It takes seconds, so it writes no checkpoint."""
    if config.recipe != "fast" or config.callbacks:
        raise InputError("The pixel model has its own recipe, and takes no callbacks. Plain model.fit takes them.")
    train, val = (None if each is None else list_labelled_pixels(as_chips(each)) for each in (train, val))
    train, val = resolve_training_chips(train, val, config.seed, config.calibrate)
    plan = config.override_plan(PIXEL_PLAN)
    with model_setup.use_seed(config.seed):
        model = model_setup.resolve_model(model, train, False, config.model_options or {})
        with model_setup.restore_model(model, InputError, TrainingFailed):
            train = model_setup.adopt_input(model, model_setup.adopt_classes(model, train), standardise=True)
            val = conform_labelled_chips(val, get_spec(model)) if val else None
            directory.start_run()
            history = fit_pixel_heads(model, train, plan, config.seed)
    record_chips(model, train, val)
    if config.calibrate and val:
        predictions = get_predictor(model).predict_chips(val, embeddings=True)
        calibrate_predictions(model, predict_reference(model, train), predictions, val, config.precision)
    return Result(model, history, plan, len(train), len(val or ()))


def _create_loop(
    model: keras.Model,
    inputs: TrainingInputs,
    config: FitConfig,
    directory: RunDirectory,
    checkpoint: Checkpoint | None,
    chosen_zoom: float,
) -> TrainingLoop:
    # A model that this same run has trained in place is not thereby being fine-tuned.
    is_fine_tuning = checkpoint.run["fine-tuning"] == "True" if checkpoint else model_setup.is_trained(model)
    is_multilabel = inputs.train.is_multilabel or get_spec(model).task.is_multilabel
    # A new head has no calibration, and must learn every chip.
    known_fraction = float(find_known_chips(model, inputs.train).mean()) if get_spec(model).calibration else 0
    workload = Workload(inputs.chip_count, is_fine_tuning, is_multilabel, bool(inputs.stream), known_fraction)
    plan = config.create_plan(workload, checkpoint.run if checkpoint else None)
    strategy = config.strategy
    uses_probe = (
        config.recipe == "fast" and not (checkpoint or is_multilabel) and needs_linear_probe(model, inputs.train)
    )
    train = model_setup.adopt_input(model, model_setup.adopt_classes(model, inputs.train), plan.standardise)
    if val := conform_labelled_chips(inputs.val, get_spec(model)) if inputs.val else None:
        val.decode()
    sampler = inputs.create_sampler(train, plan, config.seed)
    model_setup.balance_classes(model, sampler.labels, plan.balance)
    initial_digest = is_fine_tuning and get_initial_digest(model, bool(checkpoint))  # The probe moves the statistics.
    if uses_probe:
        initialise_classifier(model, train, plan.batch_size, config.seed)
    with model_setup.use_seed(config.seed):
        trainer = Trainer(model, sampler, config.seed, strategy)
    settings = {
        "recipe": config.recipe,
        "seed": config.seed,
        "normalise": config.normalise,
        "fine-tuning": is_fine_tuning,
    }
    settings["model options"] = dict(config.model_options or {})
    settings |= {"chosen zoom": chosen_zoom} if chosen_zoom < 1 else {}
    settings["starting model"] = initial_digest
    run, progress = {}, Progress()
    if directory.path or has_workers(strategy):
        run = describe_run(
            trainer, settings | {"validation chips": inputs.val_description or (val and val.compute_digest())}
        )
    if checkpoint:
        progress = checkpoint.restore_state(run, trainer)
        # Format 1 may hold unlimited offsets.
        model_setup.balance_classes(trainer.working_model, sampler.labels, plan.balance)
        emit_notice(f"Resuming from the checkpoint, in epoch {len(progress.history) + 1}.")
    elif has_workers(strategy):  # Each worker built its own model, and all must start from the chief's.
        state = broadcast_from_chief(strategy, serialise_state(run, trainer, progress))
        progress = Checkpoint(state, "The chief's state").restore_state(run, trainer)
    directory.start_run()

    callbacks = CallbackRunner(config.callbacks, trainer, config.verbose)
    return TrainingLoop(trainer, callbacks, val, progress, directory, run)
