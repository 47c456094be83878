"""The manual's `python` blocks run in order, as one program. Its `py` blocks are slow or need a download."""

import re
import shutil
from pathlib import Path

from helpers import UTM, make_mosaic, write_raster

import satclf

ROOT = Path(__file__).parents[1]
GUIDES = ("data", "training", "evaluation", "predicting", "scenes", "objects", "deployment", "large-runs", "few-labels")


def test_manual_code_blocks_run(pattern_chips, pattern_directory, random_resnet18, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(satclf.models.backbones, "get_weights_file", lambda _: str(random_resnet18))
    for name in ("chips", "tiles"):
        shutil.copytree(pattern_directory, name, ignore=shutil.ignore_patterns("*[1-9].png"))
    write_raster(tmp_path / "scene.tif", make_mosaic(pattern_chips.pixels()[::40], 2), **UTM)
    namespace = {"satclf": satclf}
    for page in ("README.md", *(f"docs/{guide}.md" for guide in GUIDES)):
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
        assert blocks
        exec("\n".join(blocks), namespace)
    assert len(namespace["predictions"]) == 24


def test_relative_links_resolve():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "models/README.md"):
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if heading:
                assert f"#-{heading}\n" in target.read_text("utf-8").lower().replace(" ", "-"), (page, heading)


def test_ci_runs_readme_test_command():
    command = next(line for line in (ROOT / "README.md").read_text("utf-8").splitlines() if "bin/pytest" in line)
    assert command in (ROOT / ".ci/run").read_text()
