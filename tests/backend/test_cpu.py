import subprocess
import sys

import pytest

SCRIPT = """
import os, pathlib, sys
from satclf import _cpu

os.environ.pop("TF_ENABLE_ONEDNN_OPTS", None)
_cpu.CPU_INFO_PATH = pathlib.Path(sys.argv[1])
{setup}
_cpu.enable_onednn()
print(os.environ.get("TF_ENABLE_ONEDNN_OPTS"))
"""


@pytest.mark.parametrize(
    ("flags", "setup", "expected"),
    [
        ("avx2 avx512f avx512bw", "", "1"),
        ("avx2", "", "None"),
        ("avx2 avx512f avx512bw avx512_vnni", "", "None"),
        (None, "", "None"),
        ("avx2 avx512f avx512bw", "os.environ['TF_ENABLE_ONEDNN_OPTS'] = '0'", "0"),
        ("avx2 avx512f avx512bw", "sys.modules['tensorflow'] = sys", "None"),
    ],
)
def test_onednn_is_enabled_only_on_avx512_without_vnni(tmp_path, flags, setup, expected):
    path = tmp_path / "cpuinfo"
    if flags:
        path.write_text(f"flags\t: {flags}\n")
    output = subprocess.check_output([sys.executable, "-c", SCRIPT.format(setup=setup), path], text=True)
    assert output.strip() == expected
