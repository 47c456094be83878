"""The command of a labelling round."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import satclf
from satclf.cli import options
from satclf.cli.application import app
from satclf.cli.startup import import_backend
from satclf.utils import InputError, defaults, format_count


@app.command("suggest")
@options.add_load_options
def suggest_chips(
    sources: Annotated[list[str], Argument(metavar="DATA...", help="A scene, its band files, or unlabelled chips.")],
    out: Annotated[Path, Option(help="The table to fill in. Its page is NAME.html.")] = Path("to-label.csv"),
    chip_count: Annotated[int, Option("--number", "-n", min=1, help="How many chips.")] = 100,
    model: Annotated[Path | None, Option(help="The current model, if there is one.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="TABLE...", help="The earlier rounds' labels.")] = None,
    seed: Annotated[int, Option(min=0, help="Another seed selects other chips.")] = 0,
    backbone: options.Backbone = defaults.RESNET18,
    overwrite: options.Overwrite = False,
    **load_options: Any,
) -> None:
    """Choose which chips to label next, and write a page to label them on. A scene is cut into tiles of --size."""
    from satclf.data.dispatch import is_table
    from satclf.labelling.tiling import is_scene

    # An option takes one value, so the further tables of `--exclude a.csv b.csv` arrive as arguments.
    further_tables = [source for source in sources[1:] if is_table(source)] if exclude else []
    sources = [sources[0], *(source for source in sources[1:] if source not in further_tables)]
    earlier_rounds = [*(exclude or ()), *further_tables]
    if len(sources) > 1 and not all(map(is_scene, sources)):
        raise InputError("Several arguments must be the files of one scene. Give each directory its own --exclude.")
    if len(sources) > 1 and "size" not in load_options:
        raise InputError("To tile a scene of several files, give the tiles' size in pixels as --size.")
    import_backend()
    pool: Any = sources if len(sources) > 1 else sources[0]
    settings = {"exclude": earlier_rounds, "backbone": backbone, "seed": seed, "overwrite": overwrite, **load_options}
    if "classes" in load_options and len(sources) == 1 and not is_scene(pool) and not Path(pool).is_dir():
        pool = satclf.data.load(pool, labelled=False, **load_options)  # In a file of labels, they select chips.
        settings = {name: value for name, value in settings.items() if name not in load_options or name == "classes"}
    table = satclf.fewlabel.suggest(model, pool, chip_count, out, **settings)
    print(f"Wrote {out} and {out.with_suffix('.html')}, with {format_count(len(table), 'chip')}.")
    print(
        _format_advice(sources, out, chip_count, model, earlier_rounds, load_options | ({"seed": seed} if seed else {}))
    )


def _format_advice(
    sources: list[str], out: Path, chip_count: int, model: Path | None, earlier_rounds: list[str], load_options: dict
) -> str:
    """Return the next commands. They name every round, since a model trained on the last one alone is far worse."""
    from satclf.labelling.tiling import is_scene

    tables, number = [*earlier_rounds, str(out)], len(earlier_rounds) + 1
    run = _find_unused_path(out.with_name(f"run{number}"))
    next_out = _find_unused_path(
        out.with_stem(re.sub(r"\d*$", lambda match: str(int(match[0] or number) + 1), out.stem, count=1))
    )
    pixel_names = [*options.RASTER_OPTIONS, *([] if is_scene(sources[0]) else ["size"])]
    has_copies = out.with_name(f"{out.stem}-chips").is_dir()  # They have only the selected bands.
    pixel_options = {name: value for name, value in load_options.items() if name in pixel_names and not has_copies}
    is_history_unknown = model is not None and not earlier_rounds
    train = ["satclf", "train", *["EARLIER_LABELS"] * is_history_unknown, *tables, *_format_options(pixel_options)]
    train += [*(["--model", str(model)] if model else []), "--out", str(run)]
    suggest = [
        "satclf",
        "suggest",
        *sources,
        *_format_options(load_options),
        "-n",
        str(chip_count),
        "--model",
        str(run),
    ]
    suggest += [argument for table in tables for argument in ("--exclude", table)]
    lines = [
        f"Label them on the page, press Save, and move the downloaded table over {out}. Or fill in its label column.",
        "Then train on all your labels, not on this round's alone:",
        f"  {shlex.join(train)}",
        *[f"EARLIER_LABELS are those that {model} was trained on. Omit it if you have none."] * is_history_unknown,
        "For another round:",
        f"  {shlex.join([*suggest, '--out', str(next_out)])}",
    ]
    return "\n".join(lines)


def _format_options(load_options: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in load_options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            arguments += [f"--{flag}", ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    return arguments


def _find_unused_path(path: Path) -> Path:
    while path.exists():
        path = path.with_stem(f"{path.stem}-new")
    return path
