"""The `satclf` command as a process: interrupts and output encoding."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_noise, write_image

import satclf

ONNX_MODEL = Path(__file__).parent / "released/format_1/compact.onnx"
# A test runner in the background passes on an ignored SIGINT.
PRELUDE = """
import os, pkgutil, runpy, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def send_interrupt(): os.kill(os.getpid(), signal.SIGINT)
"""
INTERRUPT_IMPORT = """
module = sys.argv.pop(1)
sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == module and send_interrupt())
runpy.run_module("satclf", run_name="__main__")
"""
INTERRUPT_CALL = """
class_name, _, method_name = sys.argv.pop(1).rpartition(".")
owner = pkgutil.resolve_name(class_name)
method = getattr(owner, method_name)
setattr(owner, method_name, lambda *arguments, **options: send_interrupt() or method(*arguments, **options))
runpy.run_module("satclf", run_name="__main__")
"""


def run_script(code, *arguments, **options):
    command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=300, **options)


def run_with_handler(body):
    header = "from satclf.cli.interrupts import InterruptHandler\ndef main():"
    return run_script(f"{header}{body}\nsys.exit(InterruptHandler().run_function(main))")


def test_entry_point_imports_only_the_standard_library_before_handling_interrupts():
    code = "before = set(sys.modules); import satclf.cli; print(*set(sys.modules) - before)"
    packages = {name.partition(".")[0] for name in run_script(code).stdout.decode().split()}
    assert packages - sys.stdlib_module_names == {"satclf"}


@pytest.mark.parametrize("module", ["typer", "numpy._core.multiarray", "tensorflow.python.framework.ops"])
def test_interrupt_during_import_exits_silently(module, tmp_path):
    process = run_script(INTERRUPT_IMPORT, module, "demo", "--out", tmp_path)
    assert (process.returncode, process.stderr) == (130, b"")
    assert not list(tmp_path.iterdir())


def test_interrupt_during_decoding_exits_silently(pattern_directory):
    process = run_script(
        INTERRUPT_CALL, "satclf.data.pixel_store:PixelStore._decode_shard", "inspect", pattern_directory
    )
    assert (process.returncode, process.stdout, process.stderr) == (130, b"", b"")


def test_interrupt_during_prediction_writes_nothing(tmp_path):
    shape = satclf.inference.facts_of(ONNX_MODEL).shape
    chip = write_image(tmp_path / "chip.png", make_noise(shape))
    arguments = ["predict", ONNX_MODEL, chip, "--out", tmp_path / "predictions.csv"]
    process = run_script(INTERRUPT_CALL, "satclf.inference.predictor:Predictions.from_outputs", *arguments)
    assert (process.returncode, process.stderr) == (130, b"")
    assert list(tmp_path.iterdir()) == [chip]


def test_interrupt_during_training_saves_unfinished_model(pattern_directory, tmp_path):
    arguments = ["train", pattern_directory, "--model", "ship", "--epochs", 500, "--out", tmp_path]
    process = run_script(INTERRUPT_CALL, "satclf.train.run_directory:RunDirectory.save_checkpoint_if_due", *arguments)
    assert process.returncode == 130
    assert b"Traceback" not in process.stderr
    assert b"unfinished.keras" in process.stderr
    assert (tmp_path / "unfinished.keras").is_file()


@pytest.mark.parametrize(
    "statement",
    [
        "type('Resource', (), {'__del__': lambda _: (send_interrupt(), time.sleep(1))})()",
        "try: send_interrupt(); time.sleep(1)\n    except BaseException: pass",
        "try: send_interrupt(); time.sleep(1)\n    except BaseException as error: raise ImportError from error",
        "os.kill(os.getpid(), signal.SIGTERM)",
    ],
    ids=["destructor", "discarded", "wrapped", "sigterm"],
)
def test_interrupt_stops_function_whatever_intercepts_it(statement):
    process = run_with_handler(f"\n    {statement}\n    for _ in range(100): time.sleep(0.05)\n    print('finished')")
    assert (process.returncode, process.stdout, process.stderr) == (130, b"", b"")


@pytest.mark.parametrize(("delay", "expected_output"), [(0, b"cleaned"), (1.2, b"")])
def test_only_later_interrupt_skips_cleanup(delay, expected_output):
    process = run_with_handler(f"""
    try: send_interrupt(); time.sleep(1)
    finally: time.sleep({delay}); send_interrupt(); time.sleep(0.6); print("cleaned")""")
    assert (process.returncode, process.stdout.strip(), process.stderr) == (130, expected_output, b"")


def test_interrupt_waits_for_library_import_and_then_cleans_up(tmp_path):
    (tmp_path / "slow.py").write_text("import os, time; os.kill(os.getpid(), 2); time.sleep(0.1); print('imported')")
    process = run_with_handler(f"""
    sys.path.append({str(tmp_path)!r})
    try: exec("import slow", {{"__name__": "satclf.eval"}}); [time.sleep(0.05) for _ in range(100)]; print("finished")
    finally: print("cleaned")""")
    assert (process.returncode, process.stdout.split()) == (130, [b"imported", b"cleaned"])


def test_error_without_interrupt_keeps_its_traceback():
    process = run_with_handler("\n    return 1 / 0")
    assert (process.returncode, b"ZeroDivisionError" in process.stderr) == (1, True)


def test_redirected_output_is_utf8_in_ascii_locale(tmp_path):
    for name in "abc":
        write_image(tmp_path / f"{name}.png")
    (tmp_path / "labels.csv").write_text("file,label\na.png,forêt\nb.png,森林\nc.png,水\n", "utf-8")
    # Without PYTHONUTF8=0, Python replaces the C locale's encoding by itself.
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    command = [sys.executable, "-m", "satclf", "inspect", tmp_path / "labels.csv"]
    stdout = subprocess.run(command, capture_output=True, env=environment, check=True).stdout.decode("utf-8")
    assert all(text in stdout for text in ("forêt", "森林", "水", "16×16"))
