"""A whole run: split, train, evaluate, and write the output directory."""

from typing import Any, Literal

import keras

from satclf import data
from satclf.backend import hardware
from satclf.data import predefined_splits, splits
from satclf.data.relisting import list_labelled_pixels
from satclf.eval import Report, evaluate
from satclf.eval.calibration import record_chips
from satclf.inference.conforming import conform_chips
from satclf.inference.serialization import MODEL_FILE
from satclf.models.builder import get_spec
from satclf.train import continuation
from satclf.train.cross_validation import assign_folds, train_with_folds
from satclf.train.distributed import is_chief
from satclf.train.fitting import FitConfig, Result, train_model
from satclf.train.model_setup import is_pixel_model, use_seed
from satclf.train.run_directory import CHECKPOINT_FILE, REPORT_FILES, RUN_FILES, SPLIT_FILES, RunDirectory
from satclf.utils import InputError, PathLike, TrainingFailed

MAX_FEW_CHIPS = 300
SPLIT_NOTES = {
    "predefined": "The split came with the data.",
    "random": "The split is random within each class. If chips are spatial neighbours, the metrics are optimistic.",
    "group": "The split is by group: each scene, source image or polygon is kept whole.",
    "space": "The split is by spatial block, so neighbours stay together.",
}


def run(
    model: PathLike | keras.Model,
    chips: data.Chips,
    out: PathLike | None,
    *,
    val: float = 0.2,
    test: float = 0.2,
    by: splits.SplitMethod | None = None,
    folds: int | Literal["auto"] | None = None,
    all_orientations: bool = False,
    robust: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Report:
    """Do what `satclf train` does, and return the report on the test chips.

    Args:
        model, overwrite, options: As for `fit`. `seed` also selects the split. Chips that `model` was trained on
            before are never held out.
        chips: All the labelled chips.
        out: Gets `model.keras`, `report.html`, `metrics.json`, `MODEL_CARD.md`, `history.csv` and the split lists.
        val, test, by: As for `Chips.split`.
        folds: In place of `val` and `test`, do `cross_validate` with this many folds. `"auto"` does so if there
            are at most 300 chips and no other argument asks for a split. The `pixel` model does so by default.
        all_orientations, robust: As for `satclf.eval.evaluate`.

    >>> run("compact", satclf.data.synthetic(10), tmp_path / "run", epochs=1, verbose=False).n
    8
    """
    is_automatic, fold_count = folds == "auto", None if isinstance(folds, str) else folds
    if fold_count is None and not test > 0:
        raise InputError(f"A run is evaluated on test chips, so test must be above 0, but is {test}.")
    if fold_count is not None and robust:
        raise InputError("robust needs test chips, and with folds the model is trained on every chip.")
    config = FitConfig(**options)
    with RunDirectory(out if is_chief(config.strategy) else None, overwrite).acquire_lock(
        RUN_FILES, chips
    ) as directory:
        chips = (list_labelled_pixels(chips) if is_pixel_model(model) else chips).labelled()
        chips.require_two_classes()
        if continuation.is_saved_model(model):
            with use_seed(config.seed):
                model = continuation.adapt_head(continuation.load_saved_model(model, config.model_options), chips)
        is_known = continuation.find_known_chips(model, chips)
        # Few labels are too valuable to hold out, and quick to train on several times.
        is_scarce = is_pixel_model(model) or (is_automatic and _are_few(chips))
        asks_for_split = robust or (val, test) != (0.2, 0.2) or (by is None and splits.has_predefined_split(chips))
        if fold_count is None and (asks_for_split or not is_scarce):
            assignment = continuation.assign_unseen_splits(chips, is_known, val, test, config.seed, by)
            subsets = assignment.select_subsets(chips)
            result, report = _train_and_test(model, chips, assignment, config, directory, all_orientations, robust)
        else:
            assignment = assign_folds(chips, fold_count, config.seed, by, is_known)
            subsets = chips, chips[:0], chips[:0]
            result, report = train_with_folds(model, chips, assignment, config, directory, all_orientations)
        report.history, report.training = result.history, _describe_training(result, chips, config)
        report.notes += [SPLIT_NOTES[assignment.method], *assignment.describe_dropped_chips()]
        if is_known.any():
            report.notes.append(f"The starting model knew {is_known.sum():,} of the chips. None of those is scored.")
        report.alerts += filter(None, [result.failure])
        if directory.path:
            directory.claim_files(*SPLIT_FILES, *REPORT_FILES)
            data.save_lists(subsets, directory.path / "split")
            for name in REPORT_FILES:
                report.save(directory.path / name)
        directory.finish_run(result.model, result.history)
    if result.failure:
        raise TrainingFailed("The run failed: its model predicts one class for every chip.")
    return report


def cross_validate(
    model: PathLike | keras.Model, chips: data.Chips, folds: int = 5, *, out: PathLike | None = None, **options: Any
) -> Report:
    """Return the report of every chip's out-of-fold prediction. Its `model` is then trained on all the chips.

    Folds keep groups and spatial blocks whole, as `Chips.split` does, and no fold is trained on chips that overlap it.
    The model is calibrated on the out-of-fold predictions. `report.chips.table` has each chip's `fold`.

    Args:
        model, chips, out, options: As for `run`, such as `by=` and `seed=`.
        folds: The fold count. Training takes about as long as that many runs.

    >>> cross_validate("ship", satclf.data.synthetic(10, side=20), folds=2, epochs=1, verbose=False).n
    40
    """
    return run(model, chips, out, folds=folds, **options)


def _are_few(chips: data.Chips) -> bool:
    """Return whether to cross-validate by default. A part of an earlier split, or a few groups, cannot be."""
    has_few_groups = chips.table["group"].notna().any() and chips.table["group"].nunique() < 10
    return len(chips) <= MAX_FEW_CHIPS and "split" not in chips.table and not has_few_groups


def _train_and_test(
    model: str | keras.Model,
    chips: data.Chips,
    assignment: splits.Assignment,
    config: FitConfig,
    directory: RunDirectory,
    all_orientations: bool,
    robust: bool,
) -> tuple[Result, Report]:
    train, val, test = subsets = assignment.select_subsets(chips)
    if not train or not test:
        raise InputError(
            f"No chips are left for {'the test' if train else 'training'}: {len(chips):,} chips, or their groups, are "
            "too few, or they overlap too much. Add labels, or use a smaller size= (--size)."
        )
    leak_alerts = predefined_splits.report_leaks(chips) if assignment.method == "predefined" else []
    # The lists of an earlier checkpoint or model stay until this run replaces it.
    if directory.path and not any(map(directory.has_file, (CHECKPOINT_FILE, MODEL_FILE))):
        directory.claim_files(*SPLIT_FILES)
        data.save_lists(subsets, directory.path / "split")
    result = train_model(model, train, val, config, directory)
    if boundary := chips[assignment.indices < 0]:  # They overlap training chips, so they must never be scored either.
        record_chips(result.model, conform_chips(boundary, get_spec(result.model), validate=False))
    # A predefined test list is scored whole, so that the metrics compare with published ones.
    is_predefined = assignment.method == "predefined"
    report = evaluate(
        result.model, test, all_orientations=all_orientations, robust=robust, include_training=is_predefined
    )
    report.notes.append(
        f"These are the test chips. The model ({result.model.name}) was trained on {result.train_chips:,} others "
        f"for {len(result.history)} epochs, and validated on {result.val_chips:,}."
    )
    report.alerts += leak_alerts
    return result, report


def _describe_training(result: Result, chips: data.Chips, config: FitConfig) -> dict[str, str]:
    plan = result.plan
    return {
        "Data": repr(chips).strip("<>"),
        "Parameters": f"{result.model.count_params():,}",
        "Recipe": f"{config.recipe}: {len(result.history)} epochs, batch size {plan.batch_size}, peak learning rate "
        f"{plan.learning_rate:g}, label smoothing {plan.label_smoothing:g}, seed {config.seed}"
        + (f"; then {config.refinement}" if config.refinement else ""),
        "Hardware": f"{hardware.describe_hardware()}: {result.history['seconds'].sum():,.0f} s of training",
    }
