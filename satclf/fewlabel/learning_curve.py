"""The learning-curve study, which evaluates every method on the same draws of labelled chips."""

import itertools
import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from satclf.backend.hardware import describe_hardware
from satclf.data import Chips, Source, as_chips
from satclf.data.statistics import compute_band_means
from satclf.eval import score
from satclf.eval.perturbations import apply_perturbations
from satclf.fewlabel.features import FeatureCache
from satclf.fewlabel.methods import METHODS, Setting
from satclf.fewlabel.protocol import Protocol, create_protocol
from satclf.fewlabel.study_results import TABLE_NAMES, Point, Study
from satclf.utils import InputError, PathLike, check_format, create_progress_bar, format_list
from satclf.utils.defaults import RESNET18, STUDY_BUDGETS, STUDY_METHODS
from satclf.utils.file_io import check_output, format_csv, lock_directory, write_atomically, write_text

FORMAT_VERSION = 1
MAX_ROBUSTNESS_CHIPS = 200
CSV_NAMES = (*TABLE_NAMES, "confusion", "draws")
OUTPUT_NAMES = ("protocol.json", "test.txt", "val.txt", "study.html", *(f"{name}.csv" for name in CSV_NAMES))


def study(
    chips: Chips | Source,
    budgets: Sequence[int] = STUDY_BUDGETS,
    draws: int = 3,
    methods: Sequence[str] | str = STUDY_METHODS,
    *,
    out: PathLike | None = None,
    price: float = 0.1,
    seed: int = 0,
    backbone: PathLike = RESNET18,
    rebuild: bool = False,
    overwrite: bool = False,
    verbose: bool = True,
) -> Study:
    """Measure the learning curve of each method, by default at 20, 100 and 500 labels per class.

    Args:
        chips: Labelled chips. 20% become the test set, and 50 per class the validation set.
        budgets: The label counts per class.
        draws: The number of random samples per budget.
        methods: Keys of `METHODS`, or `"all"`. `"imagenet"` implies its ablation, `"imagenet-native"`.
        out: The output directory for the tables and the page. A study in it is resumed, or extended with new methods.
        price: The cost of one label, in any currency.
        seed: The seed of the splits and the draws.
        backbone: As for `satclf.models.pretrained`.
        rebuild: Discard the points in `out`, of every method, and recompute the cached features.
        overwrite: Discard the study in `out`, and start a new one.
        verbose: Show a progress bar.

    >>> study(satclf.data.synthetic(10), budgets=[2, 4], draws=1, methods="colour", verbose=False).table().shape
    (1, 2)
    """
    names, budgets = _resolve_method_names(methods), sorted(set(budgets))
    if not budgets or budgets[0] < 1:
        raise InputError(f"budgets must be one or more counts of at least 1, but is {budgets}.")
    if draws < 1:
        raise InputError(f"draws must be at least 1, but is {draws}.")
    if price < 0:
        raise InputError(f"price must be at least 0, but is {price}.")
    chips = as_chips(chips)
    if out:
        check_study_outputs(out, chips)
    protocol, cache, points = create_protocol(chips, budgets[-1], seed), FeatureCache(rebuild), []
    with ExitStack() as stack:
        directory = Path(out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser()
        stack.enter_context(lock_directory(directory))
        if overwrite:
            _delete_points(directory)
            (directory / "protocol.json").unlink(missing_ok=True)
        keys = list(itertools.product(budgets, range(draws)))
        _write_protocol(protocol, directory, budgets, draws, backbone)
        if rebuild:  # A later call would report the stale points of other methods, budgets and draws.
            _delete_points(directory)
        # A method whose points are all stored is reported too.
        names |= {name for name in METHODS if all(_get_point_path(directory, name, *key).exists() for key in keys)}
        progress_bar = stack.enter_context(create_progress_bar(verbose))
        task = progress_bar.add_task("", total=len(names) * len(keys))
        for name, (budget, draw) in itertools.product([name for name in METHODS if name in names], keys):
            progress_bar.update(task, description=f"{name}, {budget} per class, draw {draw + 1}")
            path = _get_point_path(directory, name, budget, draw)
            if not path.exists():
                setting = Setting(None, seed + draw, backbone, cache, protocol.pool)
                _measure_point(name, protocol, budget, draw, setting, path)
            with np.load(path) as arrays:
                points.append(Point(name, budget, draw, **arrays))
            progress_bar.advance(task)
        brightness = np.concatenate([compute_band_means(batch).mean(axis=1) for batch in protocol.test.batches()])
        result = Study(points, protocol, brightness, price)
        if out:
            result.save(directory)
    return result


def check_study_outputs(directory: PathLike, chips: Chips, overwrite: bool = True) -> None:
    """Validate every file that a study writes. A resumed study may replace its own files."""
    directory = Path(directory).expanduser()
    is_resumed = (directory / "protocol.json").exists()
    for path in (*(directory / name for name in OUTPUT_NAMES), *_list_point_paths(directory)):
        check_output(path, (), chips.list_input_paths(), overwrite or is_resumed)


def _list_point_paths(directory: Path) -> list[Path]:
    return [path for name in METHODS for path in directory.glob(f"points/{name}-[0-9]*-[0-9]*.npz")]


def _delete_points(directory: Path) -> None:
    for path in _list_point_paths(directory):
        path.unlink()


def _get_point_path(directory: Path, name: str, budget: int, draw: int) -> Path:
    return directory / "points" / f"{name}-{budget}-{draw}.npz"


def _resolve_method_names(methods: Sequence[str] | str) -> set[str]:
    requested = {methods} if isinstance(methods, str) else set(methods)
    if not requested or (unknown := requested - {*METHODS, "all"}):
        problem = f"includes {format_list(unknown)}" if requested else "is empty"
        raise InputError(f"methods must be all, or names from {', '.join(METHODS)}, but {problem}.")
    if "imagenet" in requested:
        requested.add("imagenet-native")
    return set(METHODS) if "all" in requested else requested


def _write_protocol(protocol: Protocol, directory: Path, budgets: list[int], draws: int, backbone: PathLike) -> None:
    """Write the splits and the draws, after checking that `directory` does not contain another study."""
    splits = {"test": protocol.test, "val": protocol.val, "pool": protocol.pool}
    record = {"format_version": FORMAT_VERSION, "seed": protocol.seed, "backbone": str(backbone)}
    record |= {f"{split} chips": chips.compute_digest() for split, chips in splits.items()}
    path = directory / "protocol.json"
    if path.exists():
        try:
            stored_record = dict(json.loads(path.read_text("utf-8")))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is not a study protocol. Pass another directory as out= (--out).") from error
        check_format(path, stored_record.get("format_version", 0), FORMAT_VERSION)
        if mismatched_keys := [key for key in record if record[key] != stored_record.get(key)]:
            raise InputError(
                f"{directory} contains another study, which differs in: {format_list(mismatched_keys)}. "
                "Pass another directory as out= (--out), or overwrite=True (--overwrite)."
            )
    write_text(path, json.dumps({**record, "draw seeds": [[protocol.seed, draw] for draw in range(draws)]}, indent=2))
    for split in ("test", "val"):
        splits[split].save_list(directory / f"{split}.txt")
    draw_tables = [
        protocol.draw_chips(budget, draw)[0].table[["id", "label"]].assign(budget=budget, draw=draw)
        for budget, draw in itertools.product(budgets, range(draws))
    ]
    write_text(directory / "draws.csv", format_csv(pd.concat(draw_tables)))


def _measure_point(name: str, protocol: Protocol, budget: int, draw: int, setting: Setting, path: Path) -> None:
    train, setting.unlabelled = protocol.draw_chips(budget, draw)

    def get_time() -> float:
        return time.perf_counter() + setting.cache.saved_seconds  # A cache hit counts at its original cost.

    start_time = get_time()
    classify = METHODS[name](train, protocol.val, setting)
    fit_end_time = get_time()
    arrays: dict[str, Any] = {"test": classify(protocol.test)}
    arrays["seconds"] = [fit_end_time - start_time, get_time() - fit_end_time]
    sample = protocol.test.sample(MAX_ROBUSTNESS_CHIPS)
    perturbed = () if draw else apply_perturbations(sample)
    arrays["robustness"] = [score(chips.labels, classify(chips), chips.classes).macro_f1 for _, chips in perturbed]
    arrays["val"] = classify(protocol.val)
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **arrays, hardware=describe_hardware())
