"""`Chips`: the public type for labelled satellite crops."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from satclf.data import splits
from satclf.data.collection import ChipCollection
from satclf.data.concatenation import concatenate_chips
from satclf.data.georeferencing import locate_chips
from satclf.data.id_matching import find_names
from satclf.data.orientation import Augment, count_orientations
from satclf.data.pixel_store import PixelStore
from satclf.data.records import Records
from satclf.data.survey import survey_source
from satclf.data.tensorflow_check import check_tensorflow_installed
from satclf.raster import ReadOptions, Size
from satclf.utils import PathLike, check_output, write_text

if TYPE_CHECKING:
    import tensorflow as tf


class Chips(ChipCollection):
    """Chips of one size and one band list, from `satclf.data.load` or `from_arrays`.

    Subsets, such as `chips[mask]`, share their pixels, which are decoded once, when they are first needed.

    Attributes:
        classes: The class names.
        bands: The band names.
        labels: An array of shape (chip_count,) with indices into `classes`, or -1 for no label. With several tags a
            chip it has shape (chip_count, class_count), of 0 and 1, and a row of -1 for no label.
        table: A row per chip: `id`, `label`, `group`, and any other column of the source.
    """

    @classmethod
    def from_records(
        cls, records: Records, options: ReadOptions, size: Size | None = None, margin: float | None = None
    ) -> Self:
        options = replace(options, band_names=options.band_names or records.bands)
        header, spec, expects_one_size = survey_source(records.source, options, size, margin)
        store = PixelStore(records.source, len(records.table), options, header, spec)
        store.expects_one_size = expects_one_size
        return cls(records, store)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the chips of all `parts`, in order, as `first + second` does. Classes and bands match by name.

        >>> len(satclf.data.synthetic(2) + satclf.data.synthetic(3, seed=1))
        20
        """
        return concatenate_chips(list(parts))

    def __add__(self, other: Self) -> Self:
        return concatenate_chips([self, other]) if isinstance(other, Chips) else NotImplemented

    def coordinates(self) -> np.ndarray:
        """Return the longitude and latitude of each centre, of shape (chip_count, 2), with NaN where unknown."""
        return locate_chips(self)

    def select(self, names: PathLike | Iterable[str]) -> Self:
        """Return the named chips, in the order of the names.

        Args:
            names: The names, or a text file with one on each line. Each is a chip's id or its file name, with or
                without the suffix. An image's name selects all of its crops.
        """
        return self[find_names(self.table["id"].tolist(), names)]

    def save_list(self, path: PathLike) -> None:
        """Write the ids, one on each line, for `select` to read."""
        check_output(path, inputs=self.list_input_paths())
        write_text(path, "".join(f"{chip_id}\n" for chip_id in self.table["id"]))

    def split(
        self, val: float = 0.2, test: float = 0.2, seed: int = 0, by: splits.SplitMethod | None = None
    ) -> tuple[Self, Self, Self]:
        """Return stratified training, validation and test chips, whatever their order. Duplicates stay together.

        Args:
            val: The validation fraction.
            test: The test fraction.
            seed: Selects the split.
            by: `"group"` keeps each scene, source image or polygon in one split, and `"space"` each spatial block.
                Both drop the boundary chips that would overlap another split. `"random"` does neither, so neighbours
                leak. The default is the split that came with the data, or else blocks and groups where they are known.

        >>> [len(subset) for subset in satclf.data.synthetic(10).split(val=0.1, test=0.2)]
        [28, 4, 8]
        """
        chips = self.labelled()
        return splits.assign_splits(chips, val, test, seed, by).select_subsets(chips)

    def dataset(
        self,
        batch_size: int = 64,
        *,
        shuffle: bool = False,
        augment: Augment = False,
        seed: int = 0,
        one_hot: bool = False,
    ) -> tf.data.Dataset:
        """Return batches of raw float32 pixels, of shape (batch_size, height, width, bands), and labels.

        Args:
            batch_size: The last batch may be smaller.
            shuffle: Use a new order of all the chips in each epoch.
            augment: `True` for flips and quarter turns; `"mirror"` for photographs, which must stay upright.
            seed: Selects the orders and the augmentation.
            one_hot: Give one-hot labels, as `categorical_crossentropy` takes, in place of indices.

        >>> len(satclf.data.synthetic(10).dataset(16, shuffle=True))
        3
        """
        check_tensorflow_installed("Chips.dataset")
        from satclf.data import pipeline

        orientation_count, seed_rng = count_orientations(self.shape, augment), np.random.default_rng(seed)

        def sample_epoch() -> tuple[np.ndarray, np.ndarray]:
            rng = seed_rng.spawn(1)[0]
            indices = rng.permutation(len(self)) if shuffle else np.arange(len(self))
            return indices, rng.integers(orientation_count, size=len(self))

        return pipeline.create_dataset(self, sample_epoch, batch_size, orientation_count, one_hot, len(self))
