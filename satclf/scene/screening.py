"""The windows of a scene whose score reaches a threshold."""

from contextlib import closing

import numpy as np
import pandas as pd

from satclf.inference import Predictor
from satclf.scene import blocks, grid
from satclf.scene.reader import Scene

CANDIDATE_FRACTION = 0.5  # Of the threshold. No rounding error, even in bfloat16, halves a score.
MAX_BLOCK_WINDOWS = 2**16


def search_windows(
    predictor: Predictor,
    scene: Scene,
    class_index: int,
    stride: int,
    threshold: float,
    exhaustive: bool,
    task: str | None,
) -> pd.DataFrame:
    """Return the `top`, `left`, `score` and review `reason` of each window that reaches `threshold`.

    A first pass scores every window: with the model's `Screen` unless `exhaustive`, or else in bulk precision. The
    candidates are then predicted in float32, so the rounding of the first pass does not affect the result.
    """
    spec, screen, hits = predictor.spec, None if exhaustive else predictor.get_screen(), []
    height, width, band_count = spec.shape
    tops, lefts = (
        grid.get_sliding_offsets(*lengths, stride) for lengths in zip(scene.size, (height, width), strict=True)
    )
    job_count, block_pixels = 0 if screen else len(tops) * len(lefts), blocks.BLOCK_VALUES // max(band_count, 3)
    grid_blocks = grid.partition_grid(
        (len(tops), len(lefts)), (stride, stride), (1, 1), block_pixels, MAX_BLOCK_WINDOWS
    )
    with closing(blocks.iter_blocks(scene, (height, width), tops, lefts, grid_blocks, task)) as scene_blocks:
        for block in scene_blocks:
            pixel_counts = block.count_valid_pixels(
                (block.tops, block.tops + height), (block.lefts, block.lefts + width)
            )
            is_valid, scores = 2 * pixel_counts > height * width, np.full(pixel_counts.shape, np.nan)
            if screen and is_valid.any():
                scores = screen.predict_grid(block.pixels, block.tops, block.lefts)[..., class_index]
            if (is_pending := is_valid & np.isnan(scores)).any():
                predictions = block.predict_windows(predictor, is_pending, job_count)
                scores[is_pending] = predictions.probabilities[:, class_index]
            is_candidate = is_valid & (scores >= CANDIDATE_FRACTION * threshold)
            rows, columns = np.nonzero(is_candidate)
            predictions = block.predict_windows(predictor, is_candidate, job_count=0)
            candidates = pd.DataFrame(
                {
                    "top": block.extent.top + block.tops[rows],
                    "left": block.extent.left + block.lefts[columns],
                    "score": predictions.probabilities[:, class_index].astype(float),
                    "reason": predictions.get_review_reasons(spec.task, spec.calibration),
                }
            )
            hits.append(candidates[candidates["score"] >= threshold])
    return pd.concat(hits, ignore_index=True)
