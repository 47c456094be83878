"""GeoJSON output, for maps and for searches."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from satclf.scene.colours import create_palette as create_palette


def write_features(path: Path, features: Iterable[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    """Stream (geometry, properties) pairs to a GeoJSON file."""
    with open(path, "w", encoding="utf-8") as stream:
        stream.write('{"type": "FeatureCollection", "features": [')
        for index, (geometry, properties) in enumerate(features):
            feature = {"type": "Feature", "properties": properties, "geometry": geometry}
            stream.write(("," if index else "") + "\n" + json.dumps(feature, ensure_ascii=False))
        stream.write("\n]}\n")
