"""Training on few labels, then self-training on unlabelled chips."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import keras

from satclf import train as training
from satclf.data import Chips, Source
from satclf.eval import Report
from satclf.eval.calibration import PRECISION
from satclf.fewlabel.pools import load_pool, select_unlabelled_rows
from satclf.fewlabel.pseudo_labels import PseudoLabeller, add_pseudo_labels
from satclf.inference import facts_of
from satclf.inference.conforming import conform_chips
from satclf.models.backbones import RESNET18
from satclf.models.builder import set_spec
from satclf.models.transfer import compute_zoom
from satclf.train.fitting import FitConfig, train_model
from satclf.train.inputs import resolve_training_chips
from satclf.train.model_setup import is_pixel_model
from satclf.train.run_directory import RunDirectory
from satclf.utils import InputError, Notice, PathLike, emit_notice, format_count

TARGET_SIZE = 64  # Smaller chips are enlarged toward this size.
SELF_TRAINING_SAMPLES = 5000  # The approximate sample count of each round.
PROBE_WEIGHTS = (0.5, 0, 0)  # A round for each. After the first, the model is far more accurate than the probe.


def fit(
    train: Chips,
    val: Chips | None = None,
    unlabelled: Chips | None = None,
    *,
    backbone: PathLike = RESNET18,
    zoom: float | None = None,
    seed: int = 0,
    precision: float = PRECISION,
    **options: Any,
) -> keras.Model:
    """Fine-tune a pretrained model on a few labels per class, and return it calibrated.

    Args:
        train: The labelled chips.
        val: The chips for calibration only. By default, 10% of `train` is held out.
        unlabelled: Chips from the same distribution, whose labels are ignored. They must not include test chips.
            Of a whole data set that has a split, only the training chips are used.
        backbone: As for `satclf.models.pretrained`.
        zoom: As for `satclf.models.pretrained`. By default, only chips under 64 pixels are enlarged.
        seed: The random seed of the run.
        precision: The target precision of the predictions that are not marked for review.
        options: For `satclf.train.fit`, such as `epochs=`, `augment=` and `verbose=`.

    >>> model = fit(satclf.data.synthetic(5), unlabelled=satclf.data.synthetic(50, seed=1))  # doctest: +SKIP
    """
    if not isinstance(unlabelled, Chips | None):
        raise InputError(f"unlabelled must be Chips, but is a {type(unlabelled).__name__}. Use satclf.data.load.")
    if "out" in options:
        raise InputError("fewlabel.fit has no out= parameter. Save the returned model with satclf.save.")
    train, val = resolve_training_chips(train, val, seed)
    if unlabelled:
        options |= _create_options(load_pool(unlabelled, train + val if val else train, seed, {}), backbone)
    model_options = {"backbone": backbone, "zoom": zoom or compute_zoom(train.shape, TARGET_SIZE)}
    options |= {"calibrate": bool(val), "precision": precision, "seed": seed}
    return training.fit("pretrained", train, val, model_options=model_options, **options).model


def run(
    model: PathLike | keras.Model,
    chips: Chips,
    out: PathLike | None,
    unlabelled: Chips | Source | None = None,
    *,
    read_options: dict[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Do `satclf.train.run`, with self-training before the model is calibrated and evaluated.

    Args:
        model, chips, out, options: As for `satclf.train.run`.
        unlabelled: Chips of the same classes, whose labels are ignored, or a scene to cut into them. By default, the
            unlabelled rows of `chips`, if there are 500 or more, and three for each of at most 100 labels a class.
        read_options: How to read `unlabelled`, such as `{"bands": ["B04", "B03", "B02"]}`.

    >>> report = run("pretrained", satclf.data.synthetic(5), None, satclf.data.synthetic(50, seed=1))  # doctest: +SKIP
    """
    if unlabelled is None and (unlabelled := select_unlabelled_rows(chips)):
        emit_notice(f"Also learning from the {len(unlabelled):,} unlabelled chips. --unlabelled none omits them.")
    if unlabelled is not None:
        if is_pixel_model(model):
            raise InputError("The pixel model cannot use unlabelled data. To train on chips, give size= (--size).")
        chips = chips.labelled()
        read_options = {} if isinstance(unlabelled, Chips) else read_options or {}
        pool = load_pool(unlabelled, chips, options.get("seed", 0), read_options)
        model_options = options.get("model_options") or {}  # The probe takes only weights for ImageNet's RGB.
        backbone = RESNET18 if "backbone_bands" in model_options else model_options.get("backbone", RESNET18)
        options |= _create_options(pool, backbone)
    return training.run(model, chips, out, **options)


def _create_options(pool: Chips, backbone: PathLike) -> dict[str, Any]:
    if not pool:
        emit_notice("Each of the unlabelled chips equals or overlaps a labelled one, so there is no self-training.")
    return {"refinement": SelfTraining(pool, backbone)} if pool else {}


@dataclass(frozen=True)
class SelfTraining:
    """A `Refinement` that continues training on pseudo-labels for `pool`, which is in random order."""

    pool: Chips
    backbone: PathLike
    fraction: float = 1.0  # Of the pool and of the samples.

    def __str__(self) -> str:
        return f"self-training on {format_count(math.ceil(self.fraction * len(self.pool)), 'unlabelled chip')}"

    def shorten(self, fraction: float) -> SelfTraining:
        return replace(self, fraction=fraction)

    def __call__(self, model: keras.Model, train: Chips, config: FitConfig) -> None:
        spec = facts_of(model)  # Its input describes the user's files, and its digest only the chips that have labels.
        pool = conform_chips(self.pool[: math.ceil(self.fraction * len(self.pool))], spec)
        labeller = PseudoLabeller(train, pool, self.backbone)
        config = replace(config, calibrate=False, model_options=None, refinement=None)
        for probe_weight in PROBE_WEIGHTS:
            combined = add_pseudo_labels(train, pool, labeller.predict_pool(model, probe_weight))
            epochs = max(1, round(self.fraction * SELF_TRAINING_SAMPLES / max(len(combined), 1000)))
            with warnings.catch_warnings(action="ignore", category=Notice):
                train_model(model, combined, None, replace(config, epochs=epochs), RunDirectory(None))
        set_spec(model, replace(facts_of(model), input=spec.input, digest=spec.digest))
