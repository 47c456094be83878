"""int8 Inception: its throughput at 128 pixels against stock float32 Keras, and its accuracy cost on EuroSAT.

python benchmarks/int8.py $SATCLF_DATA RUN_OF_INCEPTION
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import DATA, load_eurosat, time_call
from inception_speed import build_stock_inception

import satclf

train, _, test = load_eurosat()
with tempfile.TemporaryDirectory() as directory:
    model_64px = satclf.load(sys.argv[2])
    quantised = satclf.export(model_64px, Path(directory, "64px.onnx"), int8=train[::30])
    for name, model in (("Keras", model_64px), ("int8", quantised)):
        report = satclf.eval.evaluate(model, test)
        print(f"{name}: {report.accuracy:.2%} test accuracy, {report.automatic_share:.1%} without review", flush=True)

    chips = satclf.data.load(DATA / "eurosat_rgb", size=128)[::100][:256]
    model_128px = satclf.models.inception(chips.shape, chips.classes)
    model_128px.set_weights(model_64px.get_weights())
    models = {"satclf": model_128px}
    for name, file_name, int8_chips in (("ONNX", "float32.onnx", None), ("ONNX int8", "int8.onnx", chips[::4])):
        models[name] = satclf.load(satclf.export(model_128px, Path(directory, file_name), int8_chips))
    predict_functions = {
        "stock Keras": partial(build_stock_inception().predict, chips.pixels(), batch_size=64, verbose=0)
    }
    predict_functions |= {name: partial(satclf.predict, model, chips) for name, model in models.items()}
    # The runs are interleaved, and the first is a warm-up.
    runs = [
        {name: len(chips) / time_call(predict)[1] for name, predict in predict_functions.items()} for _ in range(4)
    ][1:]
    throughputs = {name: statistics.median(run[name] for run in runs) for name in predict_functions}
    for name, throughput in throughputs.items():
        print(f"{name}: {throughput:.0f} img/s ({throughput / throughputs['stock Keras']:.2f}×)")
