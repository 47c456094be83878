"""From training polygons to a per-pixel map and its assessed areas.

python examples/land_cover.py fields.gpkg scene.tif

The first run writes the map, and points to check. Fill in their `label` in QGIS, and run it again for the assessment.
"""

import argparse
from pathlib import Path

import satclf

parser = argparse.ArgumentParser()
parser.add_argument("labels", help="points or polygons with a label")
parser.add_argument("scene")
parser.add_argument("--out", type=Path, default="land-cover")
parser.add_argument("--epochs", type=int)
arguments = parser.parse_args()

map_path, reference_path = arguments.out / "map.tif", arguments.out / "reference.gpkg"
if not reference_path.exists():
    chips = satclf.data.load(arguments.labels, images=arguments.scene)
    print(satclf.train.run("pixel", chips, arguments.out, epochs=arguments.epochs))
    print(satclf.scene.classify(arguments.out, arguments.scene, map_path, preview=arguments.out / "map.png"))
    satclf.scene.sample_points(map_path, 300, reference_path)
    print(f"Label the points in {reference_path}, then run this again.")
else:
    print(assessment := satclf.scene.assess_map(map_path, reference_path))
    assessment.save(arguments.out / "assessment.html")
