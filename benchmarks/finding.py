"""`scene.find`: its equality with `exhaustive=True`, its speed, and the accuracy of a model trained on boxes.

python benchmarks/finding.py $SATCLF_DATA harbours vhr10 speed
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, run_benchmarks, time_call
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

import satclf
from satclf.scene import grid
from satclf.utils import defaults

HARBOUR_SCENES = sorted(DATA.glob("scenes/scene_*.png"))
OFFSETS = ((0, 0), (1, 3), (2, 6), (4, 4), (7, 5))  # Rows and columns that are cropped from the top and the left.
VHR_CLASSES = ("airplane", "storage_tank")
VHR_ANNOTATIONS = DATA / "vhr10/annotations.json"


def find_objects(model, path, label, **options):
    return satclf.scene.find(model, path, label, verbose=False, **options)


def compare_harbours():
    model = satclf.load("ships")
    with tempfile.TemporaryDirectory() as directory:
        for scene in HARBOUR_SCENES:
            pixels, path = np.asarray(Image.open(scene).convert("RGB")), Path(directory, "scene.tif")
            for top, left in OFFSETS:
                Image.fromarray(pixels[top:, left:]).save(path)
                actual, expected = (find_objects(model, path, "ship", exhaustive=flag) for flag in (False, True))
                print(
                    f"{scene.name} from ({top}, {left}): {len(actual)} objects, {actual['review'].sum()} for review; "
                    f"equal to exhaustive: {actual.equals(expected)}"
                )


def predict_windows(model, path):
    """Score every window with batched `keras.Model.predict`."""
    pixels, size = np.asarray(Image.open(path).convert("RGB")), model.input_shape[1]
    windows = sliding_window_view(pixels, model.input_shape[1:])[:, :, 0]
    tops, lefts = (grid.get_sliding_offsets(length, size, defaults.SEARCH_STRIDE) for length in pixels.shape[:2])
    corners = np.stack(np.meshgrid(tops, lefts, indexing="ij"), axis=-1).reshape(-1, 2)
    batches = (windows[tuple(chunk.T)] for chunk in np.array_split(corners, len(corners) // 4096 + 1))
    return np.concatenate([model.predict(batch, batch_size=64, verbose=0) for batch in batches])


def measure_speed():
    """The first call includes tracing."""
    model, scene = satclf.load("ships"), HARBOUR_SCENES[-1]
    durations = [time_call(find_objects, model, scene, "ship")[1] for _ in range(2)]
    scores, baseline_seconds = time_call(predict_windows, model, scene)
    print(f"{scene.name}, {len(scores):,} windows: {baseline_seconds:.1f} s window by window")
    for name, seconds in zip(("first", "second"), durations, strict=True):
        print(f"find, {name} call: {seconds:.2f} s ({baseline_seconds / seconds:.1f}×)")


def read_vhr_boxes():
    document = json.loads(VHR_ANNOTATIONS.read_text())
    boxes = pd.DataFrame(document["annotations"])
    return boxes.assign(
        image=boxes["image_id"].map({image["id"]: image["file_name"] for image in document["images"]}),
        label=boxes["category_id"].map({category["id"]: category["name"] for category in document["categories"]}),
    )


def match_detections(detections, boxes):
    """Return whether each detection's centre is in a COCO box that no higher-scoring detection has matched."""
    unmatched, is_correct = list(boxes), []
    for x, y in detections[["x", "y"]].to_numpy():
        matches = [box for box in unmatched if 0 <= x - box[0] <= box[2] and 0 <= y - box[1] <= box[3]]
        is_correct.append(bool(matches))
        if matches:
            unmatched.remove(min(matches, key=lambda box: np.hypot(box[0] + box[2] / 2 - x, box[1] + box[3] / 2 - y)))
    return np.array(is_correct, bool)


def evaluate_search(model, chips, label, compare=False):
    """Search every image of `chips`. With `compare`, also search those that have the class exhaustively."""
    boxes, tables, box_count, equalities = read_vhr_boxes(), [], 0, []
    for name in sorted({Path(group).name for group in chips.table["group"]}):
        path = DATA / "vhr10/images" / name
        expected = boxes["bbox"][(boxes["image"] == name) & (boxes["label"] == label)]
        detections = find_objects(model, path, label)
        tables.append(detections.assign(is_correct=match_detections(detections, expected)))
        box_count += len(expected)
        if compare and len(expected):
            equalities.append(detections.equals(find_objects(model, path, label, exhaustive=True)))
    table = pd.concat(tables)
    for name, rows in (("all", table), ("without review", table[~table["review"]])):
        print(
            f"{label}, {box_count} boxes in {len(tables)} images, {name}: {len(rows)} detections, "
            f"precision {rows['is_correct'].mean():.1%}, recall {rows['is_correct'].sum() / box_count:.1%}"
        )
    if compare:
        print(f"{label}: equal to exhaustive in {sum(equalities)} of {len(equalities)} images")


def measure_vhr10():
    train, val, test = satclf.data.load(VHR_ANNOTATIONS, size=48, background=True).split()
    model = satclf.train.fit("ship", train, val, epochs=12, verbose=False).model
    for label in VHR_CLASSES:
        evaluate_search(model, test, label, compare=True)


if __name__ == "__main__":
    run_benchmarks(harbours=compare_harbours, vhr10=measure_vhr10, speed=measure_speed)
