"""The reader of TensorFlow Datasets, for any builder with an image and a class label."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from satclf.data.readers.tables import ColumnNames
from satclf.data.readers.tags import assign_tags
from satclf.data.records import Records
from satclf.data.sources import ArraySource, ChipSource
from satclf.raster.filesystem import File, parse_split_name
from satclf.utils import InputError, PathLike, format_list, import_extra

# TFDS keeps the band order of EuroSAT's GeoTIFFs, but not the band names.
EUROSAT_BANDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B09", "B10", "B11", "B12", "B8A")


def read_tfds(
    name: str, data_directory: PathLike | None, splits: Sequence[str] | None, columns: ColumnNames
) -> Records:
    """Download and prepare the data set if necessary, and list the examples of `splits`, by default all."""
    with import_tfds_without_gcs() as tfds:
        builder = _prepare_builder(tfds, name, data_directory)
        features, all_splits = builder.info.features, list(builder.info.splits)
        image_key, label_key = find_feature_keys(builder, name, columns.file, columns.label)
        if unknown := [split for split in splits or () if split not in all_splits]:
            raise InputError(f"tfds:{name} has no split {format_list(unknown)}. It has {format_list(all_splits)}.")
        is_encoded = isinstance(features[image_key], tfds.features.Image)  # satclf decodes these itself.
        options = {
            "decoders": {image_key: tfds.decode.SkipDecoding()} if is_encoded else None,
            "read_config": tfds.ReadConfig(try_autocache=False, interleave_cycle_length=1),
        }
        classes, rows, images, labels = features[label_key].names, [], [], []
        has_tags = features[label_key].shape != ()
        for split in splits or all_splits:
            for index, example in enumerate(builder.as_dataset(split=split, **options).as_numpy_iterator()):
                indices = np.ravel(example[label_key])
                labels.append(None if (indices < 0).any() else [classes[label] for label in indices])
                rows.append((f"{split}/{index}", next(iter(labels[-1] or ()), None), parse_split_name(split) or split))
                images.append(example[image_key])
    table = pd.DataFrame(rows, columns=["id", "label", "split"])
    if is_encoded:
        files = [File(f"tfds:{name}/{chip}", content=image) for chip, image in zip(table["id"], images, strict=True)]
        records = Records(table, ChipSource(files), classes=classes)
    else:
        arrays = np.stack(images)
        bands = EUROSAT_BANDS if name.startswith("eurosat/all") and arrays.shape[-1] == 13 else None
        records = Records(table, ArraySource(arrays), classes=classes, bands=bands)
    return assign_tags(records, labels, classes) if has_tags else records


@contextmanager
def import_tfds_without_gcs() -> Iterator[Any]:
    """Disable TFDS's requests to Google's storage and metadata servers, so it contacts only the data's source."""
    was_unset = "NO_GCE_CHECK" not in os.environ
    os.environ.setdefault("NO_GCE_CHECK", "true")
    try:
        tfds = import_extra("tensorflow_datasets", "tfds")
        with tfds.core.utils.temporary_assignment(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
            yield tfds
    finally:
        if was_unset:
            del os.environ["NO_GCE_CHECK"]


def _prepare_builder(tfds: Any, name: str, data_directory: PathLike | None) -> Any:
    try:
        builder = tfds.builder(name, data_dir=data_directory, try_gcs=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"TensorFlow Datasets has no {name!r}: {str(error).splitlines()[0]}") from error
    try:
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # A builder is third-party code, and may raise any exception.
        urls = format_list(builder.url_infos or [builder.info.homepage])
        raise InputError(
            f"Could not download tfds:{name} from {urls} ({str(error).strip().partition('\n')[0][:200]}). Download "
            f"the archive manually into {os.path.join(builder.data_dir_root, 'downloads', 'manual')}; "
            "or, if it contains a directory per class, pass it to satclf directly."
        ) from error
    return builder


def find_feature_keys(
    builder: Any, name: str, image_key: str | None = None, label_key: str | None = None
) -> tuple[str, str]:
    """Return the keys of the image and the label: those given, or else the supervised keys, or else the only ones."""
    features, supervised_keys = builder.info.features, builder.info.supervised_keys or ()
    image_keys = [key for key in features if isinstance(shape := features[key].shape, tuple) and len(shape) == 3]
    label_keys = [key for key in features if hasattr(features[key], "num_classes")]
    if not image_keys or not label_keys:
        raise InputError(f"tfds:{name} has {format_list(features, 20)}, but satclf needs an image and a class label.")

    def select_key(keys: list[str], requested: str | None, noun: str, option: str) -> str:
        matches = [key for key in keys if key in (supervised_keys if requested is None else [requested])]
        if len(matches := matches or (keys if requested is None else [])) != 1:
            raise InputError(
                f"tfds:{name} has the {noun} features {format_list(keys, 20)}. "
                f"Name the key of one with {option}_column= (--{option}-column)."
            )
        return matches[0]

    return select_key(image_keys, image_key, "image", "file"), select_key(label_keys, label_key, "label", "label")
