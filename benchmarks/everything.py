"""Time each command as a whole process, on a small and a large generated input, and print a Markdown table.

python benchmarks/everything.py [small] [large]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
from PIL import Image

import satclf


class Workload(NamedTuple):
    chip_count: int
    chip_size: int
    scene_size: int
    budgets: str


WORKLOADS = {"small": Workload(200, 32, 512, "2,5"), "large": Workload(4000, 64, 3072, "5,20")}
# `train` writes the model that the later commands use. `find` uses the shipped one, which is built for searching.
COMMANDS = (
    "inspect chips --out audit.html",
    "train chips --model compact --epochs 1 --out run",
    "evaluate run chips --include-training --out report.html",
    "predict run chips --out predictions.csv",
    "map run scene.tif --out map.tif",
    "find ships scene.tif --label ship --out ships.geojson",
    "suggest scene.tif --size {chip_size} --model run -n 20 --out round.csv",
    "study chips --budgets {budgets} --draws 2 --methods majority,colour --out study",
    "export run run.onnx",
)


def write_inputs(directory: Path, workload: Workload) -> None:
    """Write a directory of PNGs for each class, and a GeoTIFF mosaic of random chips at 3 m per pixel."""
    chips = satclf.data.synthetic(workload.chip_count // 4, workload.chip_size)
    pixels, size = chips.pixels(), workload.scene_size
    for image, row in zip(pixels, chips.table.itertuples(), strict=True):
        (class_directory := directory / "chips" / row.label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{row.id}.png", compress_level=1)
    indices = np.random.default_rng(0).integers(len(pixels), size=(size // workload.chip_size,) * 2)
    transform = rasterio.Affine(3, 0, 500_000, 0, -3, 5_000_000)
    with rasterio.open(
        directory / "scene.tif", "w", "GTiff", size, size, 3, "EPSG:32633", transform, "uint8", tiled=True
    ) as scene:
        scene.write(pixels[indices].transpose(4, 0, 2, 1, 3).reshape(3, size, size))


def time_command(command: str, directory: Path) -> tuple[float, float]:
    """Return the elapsed seconds and the CPU seconds of one process."""
    environment = os.environ | {"SATCLF_CACHE": str(directory / "cache")}
    arguments = [sys.executable, "-m", "satclf", *command.split()]
    start_time, start_cpu_time = time.perf_counter(), get_child_cpu_time()
    process = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, encoding="utf-8")
    if process.returncode:
        sys.exit(f"satclf {command} exited with {process.returncode}:\n{process.stderr}")
    return time.perf_counter() - start_time, get_child_cpu_time() - start_cpu_time


def get_child_cpu_time() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main(names: list[str]) -> None:
    if not set(names) <= set(WORKLOADS):
        sys.exit(f"The arguments must be among {', '.join(WORKLOADS)}, but are {', '.join(names)}.")
    with tempfile.TemporaryDirectory() as root:
        workloads = {Path(root, name): WORKLOADS[name] for name in names}
        headers = []
        for directory, workload in workloads.items():
            write_inputs(directory, workload)
            headers.append("{0:,} chips of {1}×{1}; a scene of {2:,}×{2:,}".format(*workload))
        print(f"| Seconds (CPU seconds) | {' | '.join(headers)} |\n|{'---|' * (len(names) + 1)}", flush=True)
        for command in COMMANDS:
            times = [time_command(command.format(**each._asdict()), directory) for directory, each in workloads.items()]
            cells = " | ".join(f"{seconds:.1f} ({cpu_seconds:.1f})" for seconds, cpu_seconds in times)
            print(f"| `{command.split()[0]}` | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
