import pickle

import numpy as np
import pytest
import tensorflow as tf
from helpers import make_noise, write_raster
from hypothesis import given
from hypothesis import strategies as st

from satclf.raster import File, Raster, ReadOptions, Window, resampling, resize_image

sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(source_size=sizes, size=sizes)
def test_resize_equals_tensorflow(source_size, size):
    image = make_noise((*source_size, 3), "float32")
    np.testing.assert_allclose(resize_image(image, size), tf.image.resize(image, size, antialias=True), rtol=1e-6)


@given(source_size=sizes, size=sizes, corner=st.tuples(st.floats(0, 0.99), st.floats(0, 0.99)))
def test_window_read_in_strips_equals_the_whole_image(source_size, size, corner):
    image = np.ma.masked_less(make_noise((*source_size, 2), "float32"), 6000)
    top, left = (int(fraction * length) for fraction, length in zip(corner, size, strict=True))
    window = Window(top, left, size[0] - top, size[1] - left)
    expected = Raster(image).read(size=size).to_array()[window.slices]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resampling, "STRIP_PIXELS", 100)
        np.testing.assert_allclose(Raster(image).read(window, size=size).to_array(), expected, rtol=1e-5)


def test_raster_pickles_as_its_path_and_options(tmp_path):
    pixels = make_noise((200, 200, 2), "uint16")
    with Raster(File(str(write_raster(tmp_path / "a.tif", pixels))), ReadOptions(nodata=pixels[0, 0, 0])) as raster:
        content = pickle.dumps(raster)
    with pickle.loads(content) as copy:
        np.testing.assert_array_equal(copy.read().valid, pixels != pixels[0, 0, 0])
    assert len(content) < 1000
