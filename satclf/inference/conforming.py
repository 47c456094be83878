"""Bringing chips to a model's input: its size, bands, resolution and units."""

from dataclasses import replace

import numpy as np

from satclf.data import Chips
from satclf.data.crop_lengths import measure_crop_lengths
from satclf.data.georeferencing import measure_pixel_size
from satclf.data.pixel_store import UnreadableFiles
from satclf.data.sources import ArraySource, PointSource
from satclf.inference.input_validation import resolve_units
from satclf.spec import ChipSpec, ModelSpec
from satclf.utils import InputError, emit_notice

SAMPLED_VALUES = 2**20
MAX_RESOLUTION_RATIO = 1.25


def conform_chips(chips: Chips, spec: ModelSpec, validate: bool = True) -> Chips:
    """Return the chips as the model takes them. Values on another scale than its training chips' are refused."""
    if not isinstance(chips, Chips):
        raise InputError(f"Expected Chips, but got {type(chips).__name__}. Make them with satclf.data.load.")
    if chips.conformed_to == spec.input:
        return chips
    chips = _conform_geometry(chips, spec.input)
    if not validate:
        return chips
    try:
        sample = chips.sample(max_values=SAMPLED_VALUES).values()
    except UnreadableFiles:
        for _ in chips.iter_chunks():  # This raises an error that lists every unreadable file.
            pass
        raise
    conversion = resolve_units(spec, sample, chips.store.units, chips.store.options.has_units)
    # A chip cannot be made to show more or less ground, so another resolution is only reported.
    actual = (expected := spec.input.resolution) and describe_chips(chips).resolution
    if actual and expected and max(actual / expected, expected / actual) >= MAX_RESOLUTION_RATIO:
        emit_notice(
            f"At the model's size these chips have {actual:.3g} m a pixel, but it was trained on {expected:.3g}. "
            "Expect lower accuracy. satclf map resamples a whole scene."
        )
    return chips.replace(conversion=conversion, conformed_to=spec.input)


def conform_labelled_chips(chips: Chips, spec: ModelSpec, validate: bool = True) -> Chips:
    """Return `conform_chips` of the labelled chips, with labels that index the model's classes.

    Classes match by name, or by index if the model has only their count, as after a plain `model.fit`.
    """
    chips = chips.labelled()
    if chips.is_multilabel and not spec.task.is_multilabel:
        raise InputError(
            "These chips have several tags, but the model predicts one class. For a plain Keras model with sigmoid "
            "outputs, use satclf.models.wrap(..., multilabel=True)."
        )
    chips = chips.as_tags() if spec.task.is_multilabel else chips
    is_by_index = (
        spec.task.has_default_names
        and spec.statistics is None
        and len(chips.classes) == len(spec.classes)
        and set(chips.classes) != set(spec.classes)
    )
    return conform_chips(chips if is_by_index else chips.with_classes(spec.classes), spec, validate)


def describe_chips(chips: Chips) -> ChipSpec:
    """Return how these chips derive from their files, with their units and their measured resolution."""
    spec = replace(chips.store.spec, bands=tuple(chips.bands), units=chips.store.units)
    spec = replace(spec, crop_lengths=measure_crop_lengths(chips))
    if (pixel_size := measure_pixel_size(chips)) is None:
        return spec
    resolution, aspect = (float(f"{value:.4g}") for value in (np.sqrt(pixel_size.prod()), np.divide(*pixel_size)))
    return replace(spec, resolution=resolution, aspect=aspect)


def _conform_geometry(chips: Chips, target: ChipSpec) -> Chips:
    store, source, zoom = chips.store, chips.store.source, np.ones(2)
    is_array = isinstance(source, ArraySource)
    # An array with the model's band count is taken as `model.predict` would take it.
    matched = replace(target, file_bands=()) if is_array and len(chips.bands) == len(target.bands) else target
    name = "The data" if is_array or not chips else chips.table["id"].iloc[0]
    indices = matched.find_bands(store.header.layout, store.options, name)
    size = target.size if target.is_size_fixed or (source.boxes.size and all(target.size)) else store.spec.size
    if size != store.spec.size and not source.boxes.size:
        (height, width), (new_height, new_width) = store.spec.size, target.size
        emit_notice(f"Chips of {width}×{height} are resized to the model's {new_width}×{new_height}.")
    if isinstance(source, PointSource) and (pixel_size := measure_pixel_size(chips)) is not None:
        zoom = target.compute_zoom(pixel_size * source.zoom, "raster")
    margin = target.margin if store.spec.margin is None else store.spec.margin
    names = store.header.layout.select(indices, store.options.band_names, name)[1]
    spec = replace(store.spec, size=size, bands=tuple(names), band_indices=tuple(indices), margin=margin)
    return chips.replace(store=store.derive(spec, zoom), bands=list(target.bands), conversion=None)
