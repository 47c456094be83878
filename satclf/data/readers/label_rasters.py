"""The readers of label rasters, and of images beside their masks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import rasterio.features
import rasterio.warp
import shapely.geometry

from satclf.data.readers import chip_placement, pixel_placement
from satclf.data.readers.request import LoadRequest
from satclf.data.records import Records, report_skipped
from satclf.data.sources import PixelSource, PointSource
from satclf.raster import File, Georeference, Location, Raster, Size, is_valid_value
from satclf.raster.decoders import detect_driver, open_dataset
from satclf.raster.vrt import is_vrt, open_vrt
from satclf.spec import PIXEL_CROP_SIZE
from satclf.utils import InputError, emit_notice, format_list

MAX_CLASS_COUNT, MAX_SCENE_PIXELS = 255, 2**29
MAX_BOUNDARY_PIXELS = 2**24  # Of labelled regions, which are traced as polygons.
STRIP_PIXELS = 2**22
BLOCKS_PER_AXIS = 10  # A complete map has no regions that could be groups, so its blocks are.
UNLABELLED = 255


class LabelRasterReader:
    """Lists the chips of label rasters, and counts what it leaves out."""

    def __init__(self, request: LoadRequest, raster_count: int = 1) -> None:
        self._request, self._size = request, request.size or (PIXEL_CROP_SIZE if request.per_pixel else None)
        self._max_pixel_count = max(100, pixel_placement.MAX_PIXEL_COUNT // raster_count)
        self._tables: list[pd.DataFrame] = []
        self._boxes: list[np.ndarray] = []
        self._scenes: list[Location] = []
        self._classes: set[str] = set()
        self._skip_counts, self._has_background = Counter[str](), False

    @property
    def chip_count(self) -> int:
        return len(self._scenes)

    def add(self, file: File, scene: Location, **columns: str | None) -> None:
        """List the chips that `file` labels in `scene`. A `group` in `columns` also prefixes their ids."""
        with Raster(scene, self._request.options) as raster:
            self._size = size = self._size or tuple(np.minimum(chip_placement.DEFAULT_SIZE, raster.size).tolist())
            class_map, names, background = _read_class_map(file, raster)
            table, boxes = self._list_chips(class_map, len(names), background, size, file)
            is_valid = chip_placement.find_valid_chips(raster, boxes)
        boxes = pixel_placement.surround_pixels(boxes, size) if self._request.per_pixel else boxes
        self._classes.update(names)
        self._skip_counts["with no valid pixel"] += int((~is_valid).sum())
        table = table.assign(label=[names[index] for index in table["label"]], **columns)[is_valid]
        boxes = boxes[is_valid]
        ids = [f"{group}#{x},{y}" for group, (x, y) in zip(table["group"], boxes[:, :2].tolist(), strict=True)]
        self._tables.append(table.assign(id=ids))
        self._boxes.append(boxes)
        self._scenes += [scene] * len(boxes)
        chip_placement.check_chip_count(len(self._scenes), file)

    def create_records(self, source: object) -> Records:
        if not self._classes:
            raise InputError(f"{source} has no labelled pixel inside the scene.")
        report_skipped(self._skip_counts, "chip", source)
        coverage, advice = f"{chip_placement.MIN_COVERAGE:.0%} of a chip", "Use a smaller size= (--size)."
        if not self._scenes:
            raise InputError(f"No class of the label masks in {source} covers {coverage} with valid pixels. {advice}")
        table = pd.concat(self._tables, ignore_index=True)
        if missing_classes := sorted(self._classes - set(table["label"])):
            emit_notice(f"The class {format_list(missing_classes, 20)} of {source} never covers {coverage}. {advice}")
        if self._has_background:
            emit_notice(f"{source} declares no nodata value, so 0 is a class. classes= (--classes) can leave it out.")
        table = table if self._request.labelled else table.drop(columns="label")
        source_type = PixelSource if self._request.per_pixel else PointSource
        return Records(table, source_type(self._scenes, np.concatenate(self._boxes)))

    def _list_chips(
        self, class_map: np.ndarray, class_count: int, background: int, size: Size, file: File
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Treat separate labelled regions as polygons. Cut a complete map, or the background, into a grid."""
        is_sparse, background = _detect_regions(class_map, background, file)
        self._has_background |= background != UNLABELLED
        grid_classes = range(class_count) if not is_sparse else [] if background == UNLABELLED else [background]
        if self._request.per_pixel:
            labels, boxes = _sample_class_pixels(class_map, grid_classes, self._max_pixel_count)
        else:
            grid, is_labelled = _label_cells(class_map, grid_classes, size, file)
            if not is_sparse:
                self._skip_counts["of mixed classes"] += int((is_labelled & (grid == UNLABELLED)).sum())
            cells = np.argwhere(grid != UNLABELLED)
            labels, boxes = grid[*cells.T], np.hstack([cells * size, (cells + 1) * size])[:, [1, 0, 3, 2]]
        blocks = (boxes[:, :2] + boxes[:, 2:]) // (2 * -(-max(class_map.shape) // BLOCKS_PER_AXIS))
        rows = [(label, f"block {x},{y}") for label, (x, y) in zip(labels.tolist(), blocks.tolist(), strict=True)]
        if is_sparse:
            is_region = (class_map != UNLABELLED) & (class_map != background)
            regions = list(rasterio.features.shapes(class_map, is_region, connectivity=8))
            polygons = np.fromiter((shapely.geometry.shape(geometry) for geometry, _ in regions), object)
            if self._request.per_pixel:
                values = np.array([value for _, value in regions])
                indices, region_boxes = pixel_placement.place_pixels(
                    polygons, values, class_map.shape, file, self._max_pixel_count
                )
            else:
                indices, region_boxes = chip_placement.place_chips(polygons, size, class_map.shape, file)
            rows += [(int(regions[index][1]), f"region {index}") for index in indices.tolist()]
            boxes = np.concatenate([boxes, region_boxes])
        return pd.DataFrame(rows, columns=["label", "group"]), boxes


def _sample_class_pixels(
    class_map: np.ndarray, classes: Sequence[int], max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels, and the left, top, right and bottom, of a sample of the pixels of `classes`."""
    areas = sum(np.bincount(class_map[rows].ravel(), minlength=256) for rows in _iter_strips(class_map.shape))
    chunks = [np.zeros((0, 2), int)]
    for label, step in zip(
        classes, pixel_placement.compute_steps(np.take(areas, np.array(classes, int)), max_count), strict=True
    ):
        chunks.append(np.argwhere(class_map[step // 2 :: step, step // 2 :: step] == label) * step + step // 2)
    positions = np.concatenate(chunks)
    positions = positions[pixel_placement.thin_pixels(class_map[*positions.T], max_count)]
    return class_map[*positions.T], np.hstack([positions[:, ::-1], positions[:, ::-1] + 1])


def _iter_strips(size: Size, step: int = 1) -> Iterator[slice]:
    strip_height = step * max(1, STRIP_PIXELS // (size[1] * step))
    return (slice(top, min(top + strip_height, size[0])) for top in range(0, size[0], strip_height))


def _detect_regions(class_map: np.ndarray, background: int, file: File) -> tuple[bool, int]:
    """Return whether classes border on unlabelled pixels more than on each other, and `background` if it dominates."""
    if 2 * np.count_nonzero(class_map == background) <= np.count_nonzero(class_map != UNLABELLED):
        background = UNLABELLED
    outer_count = inner_count = 0
    for rows in _iter_strips(class_map.shape):
        strip = np.where(class_map[rows] == background, UNLABELLED, class_map[rows])
        for first, second in ((strip[1:], strip[:-1]), (strip[:, 1:], strip[:, :-1])):
            is_outer = np.maximum(first, second)[first != second] == UNLABELLED
            outer_count, inner_count = outer_count + is_outer.sum(), inner_count + (~is_outer).sum()
    if outer_count > max(inner_count, MAX_BOUNDARY_PIXELS):
        raise InputError(
            f"The regions of {file} have {outer_count:,} boundary pixels, past the limit of {MAX_BOUNDARY_PIXELS:,}."
        )
    return bool(outer_count > inner_count), background


def _label_cells(
    class_map: np.ndarray, classes: Sequence[int], size: Size, file: File
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class that covers each cell of a grid, or `UNLABELLED`, and whether each has a labelled pixel."""
    row_count, column_count = np.floor_divide(class_map.shape, size).tolist()
    labels = np.full((row_count, column_count), UNLABELLED, "uint8")
    is_labelled = np.zeros((row_count, column_count), bool)
    chip_count = 0
    for rows in _iter_strips((row_count, max(1, column_count * size[0] * size[1]))) if classes else ():
        strip = class_map[rows.start * size[0] : rows.stop * size[0], : column_count * size[1]]
        cells = strip.reshape(rows.stop - rows.start, size[0], column_count, size[1]).swapaxes(1, 2)
        cells = np.sort(cells.reshape(*cells.shape[:2], size[0] * size[1]), kind="stable")
        medians = cells[..., cells.shape[-1] // 2]  # A class that covers most of a cell is its median.
        is_covered = (cells == medians[..., None]).mean(axis=-1) >= chip_placement.MIN_COVERAGE
        labels[rows] = np.where(is_covered & np.isin(medians, classes), medians, UNLABELLED)
        is_labelled[rows] = cells[..., 0] != UNLABELLED
        chip_count += int((labels[rows] != UNLABELLED).sum())
        chip_placement.check_chip_count(chip_count, file)
    return labels, is_labelled


def _read_class_map(file: File, scene: Raster) -> tuple[np.ndarray, list[str], int]:
    """Return class indices on the scene's grid, their names, and the index of 0 if it could mean "unlabelled"."""
    if (pixel_count := scene.size[0] * scene.size[1]) > MAX_SCENE_PIXELS:
        raise InputError(
            f"{scene} has {pixel_count:,} pixels, past the limit of {MAX_SCENE_PIXELS:,} for a label raster."
        )
    class_map, index_by_value = np.empty(scene.size, "uint8"), dict[float, int]()
    try:
        with ExitStack() as resources:
            if not is_vrt(file) and not (driver := detect_driver(file)):
                raise InputError(f"{file} is not a TIFF or PNG label mask. JPEG compression would alter its classes.")
            dataset = open_vrt(file, resources) if is_vrt(file) else open_dataset(file, str(driver), resources)
            is_colour = dataset.count in (3, 4) and dataset.dtypes[0] == "uint8"
            if (dataset.count > 1 and not is_colour) or dataset.subdatasets:
                raise InputError(f"{file} has several bands or pages, but a label mask has one, or RGB colours.")
            for rows in _iter_strips(scene.size):
                indices, values = pd.factorize(_read_strip(dataset, file, scene, rows).ravel())
                if (values % 1).any() or len({*index_by_value, *values[: MAX_CLASS_COUNT + 1]}) > MAX_CLASS_COUNT:
                    raise InputError(f"{file} is not a label mask, which has at most {MAX_CLASS_COUNT} integer values.")
                lookup = [index_by_value.setdefault(value, len(index_by_value)) for value in values.tolist()]
                class_map[rows] = np.array([*lookup, UNLABELLED], "uint8")[indices].reshape(-1, scene.size[1])
            background = index_by_value.get(0, UNLABELLED) if dataset.nodata is None else UNLABELLED
    except InputError:
        raise
    except (OSError, ValueError, rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
        raise InputError(f"{file} cannot be read ({error.__cause__ or error}).") from error
    names = _read_category_names(file)
    return class_map, [names.get(value) or _format_value(int(value), is_colour) for value in index_by_value], background


def _read_strip(dataset: Any, file: File, scene: Raster, rows: slice) -> np.ndarray:
    """Return the labels of the scene's `rows`, with NaN for none. A colour is packed into one number."""
    source, target, bands = Georeference.from_dataset(dataset), scene.georeference, list(dataset.indexes[:3])
    is_georeferenced = source.crs and target.crs
    if dataset.shape == scene.size and (source == target or not is_georeferenced):
        strip = dataset.read(bands, window=((rows.start, rows.stop), (0, scene.size[1])), masked=True)
        values = np.where(np.ma.getmaskarray(strip).all(axis=0), np.nan, strip.data.astype(float))
    elif is_georeferenced and not target.gcps:
        values = np.full((len(bands), rows.stop - rows.start, scene.size[1]), np.nan)
        grid = {"dst_transform": target.shift(rows.start, 0).transform, "dst_crs": target.crs, "dst_nodata": np.nan}
        alpha_band = 4 if dataset.count == 4 else 0
        rasterio.warp.reproject(rasterio.band(dataset, bands), values, src_alpha=alpha_band, tolerance=0.01, **grid)
    else:
        raise InputError(
            f"The mask {file} and {scene} must have the same size, or each a coordinate system and transform."
        )
    values = values[0] if len(bands) == 1 else np.tensordot([2**16, 2**8, 1], values, 1)
    return np.where(is_valid_value(values), values, np.nan)


def _format_value(value: int, is_colour: bool) -> str:
    """Name a colour as `#rrggbb`, and a grey level or any other value by its number."""
    return str(value) if not is_colour else f"#{value:06x}" if value % 0x010101 else str(value // 0x010101)


def _read_category_names(file: File) -> dict[float, str | None]:
    """Return the class names in GDAL's auxiliary file, which satclf's own maps have too."""
    sidecar = file._replace(member=f"{file.member}.aux.xml") if file.member else File(f"{file.path}.aux.xml")
    with suppress(ElementTree.ParseError):
        if sidecar.exists():
            return dict(enumerate(node.text for node in ElementTree.fromstring(sidecar.read()).iter("Category")))
    return {}
