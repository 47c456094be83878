import io

import numpy as np
import pytest
from helpers import make_noise
from PIL import Image

from satclf import InputError, data


def encode_jpeg(size, **options):
    Image.fromarray(make_noise((size, size, 3))).save(stream := io.BytesIO(), "JPEG", **options)
    return stream.getvalue()


@pytest.mark.parametrize("progressive", [False, True])
def test_data_after_end_marker_is_ignored_and_truncation_is_detected(tmp_path, progressive):
    content = encode_jpeg(64, progressive=progressive, comment=encode_jpeg(8))  # The comment imitates a thumbnail.
    (tmp_path / "plain.jpg").write_bytes(content)
    (tmp_path / "trailer.jpg").write_bytes(content + b"video\xff\xda\x00")
    (tmp_path / "truncated.jpg").write_bytes(content[:-300])
    np.testing.assert_array_equal(*(data.load(tmp_path / name).pixels() for name in ("plain.jpg", "trailer.jpg")))
    with pytest.raises(InputError, match="a truncated JPEG"):
        data.load(tmp_path / "truncated.jpg").pixels()
