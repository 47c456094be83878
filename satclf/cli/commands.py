"""The commands on chips: each is a call to the library, which is imported on use so that `--help` is quick."""

import itertools
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import satclf
from satclf.cli import options
from satclf.cli.application import app, check_optional_output
from satclf.cli.options import (
    AllOrientations,
    ModelArgument,
    Overwrite,
    SourceArgument,
    SourcesArgument,
    SplitLists,
    split_commas,
)
from satclf.cli.startup import import_backend
from satclf.utils import InputError, defaults, format_csv, write_text
from satclf.utils.file_io import check_distinct_outputs

MODEL_HELP = (
    "pretrained, pixel, compact, inception, vgg, resnet or ship. Or a run, a model file, eurosat or ships, to continue."
)
UNLABELLED_HELP = "Chips or a scene to learn from without labels, or none. By default, a table's many unlabelled rows."


@app.command("demo")
def run_demo(
    out: Annotated[Path | None, Option(help="By default, a new satclf-demo directory.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train on synthetic chips and map a synthetic scene, with no data and no network."""
    from satclf.data.synthetic import write_scene

    names = itertools.chain(["satclf-demo"], (f"satclf-demo-{number}" for number in itertools.count(2)))
    out = out or next(path for path in map(Path, names) if not path.exists())
    _check_run_outputs(
        out, overwrite, "scene.png", "map.png", "map.tif", "map.tif.aux.xml", "map.tif.ovr", "map.areas.csv"
    )
    print("Training on 800 synthetic chips. They are patterns, not satellite imagery.")
    _print_run(satclf.train.run("compact", satclf.data.synthetic(200), out, epochs=10, overwrite=overwrite), out)
    scene = write_scene(out / "scene")
    print(f"\n{satclf.scene.classify(out, scene, out / 'map.tif', preview=out / 'map.png', verbose=False)}")


@app.command("inspect")
@options.add_load_options
def inspect_data(
    sources: SourcesArgument,
    out: Annotated[Path | None, Option(help="Also write an HTML page, with sample chips of each class.")] = None,
    split_lists: SplitLists = None,
    overwrite: Overwrite = False,
    **load_options: Any,
) -> None:
    """Count classes, sizes, unreadable files and duplicates."""
    check_optional_output(out, [".html"], overwrite)
    print(audit := satclf.data.audit(_load_chips(sources, split_lists, load_options)))
    if out:
        audit.save(out)
        print(f"\nWrote {out}")


@app.command("train")
@options.add_load_options
def train_model(
    sources: SourcesArgument,
    out: Annotated[Path, Option(help="The directory for the model, the report and the metrics.")] = Path("run"),
    model: Annotated[str | None, Option(help=MODEL_HELP)] = None,
    unlabelled: Annotated[str | None, Option(metavar="DATA", help=UNLABELLED_HELP)] = None,
    recipe: Annotated[Literal["fast", "adam", "rmsprop"], Option(help="The optimiser and its schedule.")] = "fast",
    epochs: Annotated[int | None, Option(min=1, help="By default it follows the size of the data.")] = None,
    seed: Annotated[int, Option(min=0, help="Selects the split and the training order.")] = 0,
    split_lists: SplitLists = None,
    split_by: Annotated[Literal["random", "group", "space"] | None, Option(help="By default, blocks.")] = None,
    folds: Annotated[int | None, Option(min=2, help="Cross-validate, then train on all the labels.")] = None,
    val: Annotated[float, Option(help="The validation fraction.")] = 0.2,
    test: Annotated[float, Option(help="The test fraction.")] = 0.2,
    batch_size: Annotated[int | None, Option(min=1, help="Chips per step.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    augment: Annotated[Literal["turns", "mirror", "none"] | None, Option(help="mirror suits photographs.")] = None,
    balance: Annotated[bool | None, Option(help="Predict as if classes were equally common.")] = None,
    backbone: Annotated[str | None, Option(help="For pretrained: a timm name or a .safetensors file.")] = None,
    stages: Annotated[int | None, Option(help="For pretrained: how many of its four stages to keep.")] = None,
    freeze: Annotated[int | None, Option(help="For pretrained: how many stages are frozen.")] = None,
    zoom: Annotated[float | None, Option(help="For pretrained: enlarge the chips inside the model.")] = None,
    backbone_bands: Annotated[str | None, Option(help="The band order of a backbone that is not RGB.")] = None,
    backbone_mean: Annotated[str | None, Option(help="What that backbone subtracts, for all bands or each.")] = None,
    backbone_std: Annotated[str | None, Option(help="What it then divides by, such as 10000.")] = None,
    precision: Annotated[float, Option(help="The target precision without review.")] = defaults.PRECISION,
    robust: options.Robust = False,
    all_orientations: AllOrientations = False,
    overwrite: Overwrite = False,
    **load_options: Any,
) -> None:
    """Split the chips, train a model, and evaluate it on the test chips."""
    if split_lists and split_by:
        raise InputError("--split-lists and --split-by both choose the split. Give one.")
    _check_run_outputs(out, overwrite)
    model_options: dict[str, Any] = {"backbone": backbone, "stages": stages, "freeze": freeze, "zoom": zoom}
    model_options["backbone_bands"] = backbone_bands and split_commas(backbone_bands)
    for name, text in (("backbone_mean", backbone_mean), ("backbone_std", backbone_std)):
        model_options[name] = text and options.parse_numbers(text, name)
    settings: dict[str, Any] = {"val": val, "test": test, "by": split_by, "seed": seed, "precision": precision}
    settings |= {
        "folds": folds or (None if model else "auto"),
        "recipe": recipe,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    settings |= {"balance": balance, "robust": robust, "all_orientations": all_orientations, "overwrite": overwrite}
    settings["augment"] = {"turns": True, "mirror": "mirror", "none": False, None: None}[augment]
    settings["model_options"] = {name: value for name, value in model_options.items() if value is not None}
    is_pixel_default = not (model or settings["model_options"] or "size" in load_options or recipe != "fast")
    per_pixel = model == "pixel" or (is_pixel_default and "images" in load_options)
    chips = _load_chips(sources, split_lists, load_options | {"per_pixel": per_pixel})
    if chips.is_per_pixel and chips.is_multilabel and not model:  # The pixel model has one label a pixel.
        chips = _load_chips(sources, split_lists, load_options)
    if is_pixel_default and chips.is_per_pixel:
        print("The labels are on a scene, so the model is pixel. For a map of chips, give --size or --model.")
    model = model or ("pixel" if chips.is_per_pixel else "pretrained")
    # Self-training downloads a backbone, so no other model does it unasked.
    if unlabelled == "none" or (unlabelled is None and (model != "pretrained" or chips.has_label.all())):
        report = satclf.train.run(model, chips, out, **settings)
    else:
        read_options = {name: value for name, value in load_options.items() if name in options.RASTER_OPTIONS}
        report = satclf.fewlabel.run(model, chips, out, unlabelled, read_options=read_options, **settings)
    _print_run(report, out)


@app.command("evaluate")
@options.add_load_options
def evaluate_model(
    model: ModelArgument,
    sources: SourcesArgument,
    out: Annotated[Path | None, Option(help="Write the report as .html, .json, .csv, .png or .md.")] = None,
    list_path: Annotated[Path | None, Option("--list", help="Score only the chips that this file names.")] = None,
    suspects: Annotated[Path | None, Option(help="Write the likeliest label errors as CSV, with a page.")] = None,
    split_lists: SplitLists = None,
    include_training: Annotated[bool, Option("--include-training", help="Also score the training chips.")] = False,
    robust: options.Robust = False,
    all_orientations: AllOrientations = False,
    overwrite: Overwrite = False,
    **load_options: Any,
) -> None:
    """Score a model on labelled chips: the test chips, if the data has a split."""
    from satclf.data.relisting import list_for_model
    from satclf.eval.report_writers import REPORT_SUFFIXES

    check_distinct_outputs(out, suspects)
    page = suspects and suspects.with_suffix(".html")
    if page and out and page.resolve() == out.resolve():
        page = page.with_stem(f"{page.stem}-suspects")
    chips = _load_chips(sources, None, load_options)
    for output, suffixes in ((out, REPORT_SUFFIXES), (suspects, [".csv"]), (page, [".html"])):
        check_optional_output(output, suffixes, overwrite, itertools.chain(chips.list_input_paths(), [list_path or ""]))
    import_backend(model)
    chips, advice = list_for_model(chips, satclf.inference.facts_of(model).input), ""
    chips = satclf.data.read_lists(chips, split_lists) if split_lists else chips
    if suspects and page:
        write_text(suspects, format_csv((label_errors := satclf.eval.label_errors(model, chips)).round(4)))
        corrections = satclf.labelling.write_suspects_page(label_errors, chips, page, overwrite=overwrite)
        command = shlex.join(["satclf", "train", *sources, str(corrections)])
        advice = f"\n\nWrote {suspects}. Correct its labels on {page}, press Save, and train with both:\n  {command}"
    chips = chips.select(list_path).drop_split() if list_path else chips
    report = satclf.eval.evaluate(
        model, chips, all_orientations=all_orientations, robust=robust, include_training=include_training
    )
    print(f"{report}{advice}")
    if out:
        report.save(out)
        print(f"\nWrote {out}")


@app.command("predict")
@options.add_load_options
def predict_labels(
    model: ModelArgument,
    sources: Annotated[list[str], Argument(metavar="DATA...", help="Several images, or one source of any kind.")],
    out: Annotated[Path | None, Option(help="The CSV file to write. By default it is printed.")] = None,
    review: Annotated[Path | None, Option(help="Write the chips that need review as CSV, with a page.")] = None,
    all_orientations: AllOrientations = False,
    overwrite: Overwrite = False,
    **load_options: Any,
) -> None:
    """Label new chips."""
    from satclf.utils.class_summaries import MAX_CLASS_COUNT

    check_optional_output(out, [".csv"], overwrite, sources)
    check_distinct_outputs(out, review)
    source: Any = sources if len(sources) > 1 else sources[0]
    if review:
        source, load_options = satclf.data.load(source, labelled=False, **load_options), {}
        satclf.labelling.tables.check_round_outputs(review, source.list_input_paths(), overwrite)
    import_backend(model)
    predictions = satclf.predict(model, source, all_orientations=all_orientations, **load_options)
    if out:
        write_text(out, format_csv(predictions.round(6)))
        print(predictions["label"].value_counts().to_string(header=False, max_rows=MAX_CLASS_COUNT))
        print(f"\n{predictions['review'].sum():,} of {len(predictions):,} need review. Wrote {out}")
    else:
        print(format_csv(predictions.round(6)), end="")
    if review:
        multilabel = satclf.inference.facts_of(model).task.is_multilabel
        count = satclf.labelling.write_review_queue(
            predictions, source, review, multilabel=multilabel, overwrite=overwrite
        )
        message = f"Wrote {review}. Label it on {review.with_suffix('.html')}, and train on it with your other labels."
        print(message if count else f"No chip needs review, so {review} is not written.", file=sys.stderr)


@app.command("study")
@options.add_load_options
def run_study(
    source: SourceArgument,
    out: Annotated[Path, Option(help="The directory for the tables and the page.")] = Path("study"),
    methods: Annotated[str, Option(help=f"all, or some of {defaults.METHOD_NAMES}.")] = ",".join(
        defaults.STUDY_METHODS
    ),
    budgets: Annotated[str, Option(help="Labels per class.")] = ",".join(map(str, defaults.STUDY_BUDGETS)),
    draws: Annotated[int, Option(min=1, help="How many times each budget is sampled.")] = 3,
    price: Annotated[float, Option(min=0, help="Of one label.")] = 0.1,
    seed: Annotated[int, Option(min=0, help="Selects the split and the draws.")] = 0,
    backbone: options.Backbone = defaults.RESNET18,
    rebuild: Annotated[bool, Option("--rebuild", help="Recompute every feature and point.")] = False,
    overwrite: Overwrite = False,
    **load_options: Any,
) -> None:
    """Measure how accuracy grows with the label count, for each method."""
    if not all(budget.isdecimal() for budget in split_commas(budgets)):
        raise InputError(f"--budgets takes whole numbers, as 20,100,500, but is {budgets}.")
    import_backend()
    chips, budget_list = satclf.data.load(source, **load_options), list(map(int, split_commas(budgets)))
    satclf.fewlabel.learning_curve.check_study_outputs(out, chips, overwrite)
    settings: dict[str, Any] = {"price": price, "seed": seed, "backbone": backbone, "rebuild": rebuild, "out": out}
    print(satclf.fewlabel.study(chips, budget_list, draws, split_commas(methods), overwrite=overwrite, **settings))
    print(f"\nWrote {out / 'study.html'}, and its tables as CSV")


@app.command("export")
@options.add_load_options
def export_model(
    model: ModelArgument,
    out: Annotated[Path, Argument(help="A .onnx or .tflite file, or a new directory for a SavedModel.")],
    int8: Annotated[str | None, Option(metavar="DATA", help="Quantise the ONNX file on these chips.")] = None,
    overwrite: Overwrite = False,
    **load_options: Any,
) -> None:
    """Write a model for other runtimes, and check that it predicts the same."""
    check_optional_output(out if out.suffix else None, [], overwrite, [model])
    import_backend()
    print(satclf.export(model, out, None if int8 is None else satclf.data.load(int8, **load_options), overwrite))


def _load_chips(sources: list[str], split_lists: str | None, load_options: dict[str, Any]) -> satclf.data.Chips:
    chips = satclf.data.load(sources if len(sources) > 1 else sources[0], **load_options)
    return satclf.data.read_lists(chips, split_lists) if split_lists else chips


def _is_chief() -> bool:
    """The first call joins any cluster, which must happen before TensorFlow runs an operation."""
    return satclf.train.distributed.is_chief(satclf.train.default_strategy())


def _check_run_outputs(directory: Path, overwrite: bool, *extra_names: str) -> None:
    import_backend()
    from satclf.train.run_directory import RUN_FILES, RunDirectory

    if _is_chief():
        RunDirectory(directory, overwrite).check_outputs((*RUN_FILES, *extra_names), replace_files=False)


def _print_run(report: satclf.eval.Report, directory: Path) -> None:
    print(f"\n{report}")
    if _is_chief():
        print(f"\nWrote {directory / 'model.keras'}, {directory / 'report.html'} and {directory / 'metrics.json'}")
