"""Training from a streamed `tf.data.Dataset`, against the same chips in memory: whole `fit` calls, interleaved.

python benchmarks/streaming.py $SATCLF_DATA
"""

import numpy as np
import tensorflow as tf
from common import load_eurosat, sample_per_class, time_call

import satclf

chips = sample_per_class(load_eurosat()[0], 256).drop_split()
pixels, labels = chips.pixels(), chips.labels
inputs = {
    "in memory": satclf.data.from_arrays(pixels, labels),
    "streamed": tf.data.Dataset.from_tensor_slices((pixels, labels)).batch(32),
}
durations = {name: [] for name in inputs}
for _ in range(3):
    for name, train in inputs.items():
        durations[name].append(
            time_call(satclf.train.fit, "compact", train, epochs=2, calibrate=False, verbose=False)[1]
        )
in_memory, streamed = (np.median(seconds) for seconds in durations.values())
print(f"In memory {in_memory:.1f} s, streamed {streamed:.1f} s: {in_memory / streamed:.2f} of the speed")
