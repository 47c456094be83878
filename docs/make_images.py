"""Write the README's images from the output of `satclf demo`. It needs `chromium` on the path.

satclf demo --out satclf-demo && python docs/make_images.py satclf-demo
"""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

IMAGE_WIDTH = 1100


def capture_report(path: Path) -> bytes:
    """Return a screenshot of the page, from its top to the end of the training curves."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(viewport={"width": IMAGE_WIDTH, "height": 800})
        page.goto(path.resolve().as_uri())
        box = page.get_by_alt_text("Loss and accuracy by epoch").bounding_box()
        clip = {"x": 0, "y": 0, "width": IMAGE_WIDTH, "height": box["y"] + box["height"] + 12}
        return page.screenshot(full_page=True, clip=clip)


def write_small_png(content: bytes, name: str) -> None:
    image = Image.open(io.BytesIO(content)).convert("RGB")
    image.thumbnail((IMAGE_WIDTH, image.height))
    image.quantize(256, Image.Quantize.MEDIANCUT).save(Path(__file__).with_name(name), optimize=True)


demo_directory = Path(sys.argv[1])
write_small_png(capture_report(demo_directory / "report.html"), "demo-report.png")
write_small_png((demo_directory / "map.png").read_bytes(), "demo-map.png")
