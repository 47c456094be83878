import configparser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_setup_cfg_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", "utf-8")
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "satclf").rglob("__init__.py")}
    assert set(setup["options"]["packages"].split()) == packages | {"satclf.shipped"}
