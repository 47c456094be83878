"""What a pixel means: its value, validity, band, units and position. Chips and scenes both read through `Raster`."""

from satclf.raster.bands import GREY, RGB, BandLayout, Bands, find_rgb_indices, get_default_band_names, has_band_names
from satclf.raster.filesystem import Directory, File, resolve_path
from satclf.raster.georeferencing import WGS84, Georeference
from satclf.raster.locations import Location, list_files
from satclf.raster.pixels import Pixels, Size, Window, is_valid_value, mask_nodata
from satclf.raster.reader import Raster, ReadOptions
from satclf.raster.resampling import resize_image
from satclf.raster.units import Units
