import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import safetensors.numpy
from helpers import make_noise, write_image

import satclf
import satclf.cli

hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SATCLF_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if "SATCLF_DATA" not in os.environ:
        pytest.skip("SATCLF_DATA is not set")
    return Path(os.environ["SATCLF_DATA"])


@pytest.fixture(scope="session")
def pattern_chips():
    return satclf.data.synthetic(60, side=24)


@pytest.fixture(scope="session")
def pattern_splits(pattern_chips):
    return pattern_chips.split()


@pytest.fixture(scope="session")
def fit_result(pattern_splits):
    """A trained model that the session shares, so tests must not mutate it."""
    return satclf.train.fit("compact", *pattern_splits[:2], epochs=12, verbose=False)


@pytest.fixture(scope="session")
def colour_chips():
    """Alternating red (class 0) and blue (class 1) chips."""
    labels = np.arange(96) % 2
    pixels = make_noise((96, 18, 18, 3)) // 4 + np.eye(3, dtype="uint8")[labels * 2, None, None] * 120
    return satclf.data.from_arrays(pixels, labels)


@pytest.fixture(scope="session")
def pattern_directory(pattern_chips, tmp_path_factory):
    directory = tmp_path_factory.mktemp("patterns")
    for pixels, row in zip(pattern_chips.pixels(), pattern_chips.table.itertuples(), strict=True):
        write_image(directory / row.label / f"{row.id}.png", pixels)
    return directory


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments):
        """Return the exit status, stdout and stderr."""
        return satclf.cli.main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def random_resnet18(tmp_path_factory):
    """A weights file with timm's names and shapes, for all four stages."""
    rng, weights = np.random.default_rng(0), {}

    def add_conv_weights(conv_name, norm_name, input_channels, filters, kernel_size):
        shape = (filters, input_channels, kernel_size, kernel_size)
        weights[f"{conv_name}.weight"] = rng.normal(0, (input_channels * kernel_size**2) ** -0.5, shape)
        for parameter in ("weight", "bias", "running_mean", "running_var"):
            is_zero_centred = parameter in ("bias", "running_mean")
            weights[f"{norm_name}.{parameter}"] = rng.uniform(0.5, 1.5, filters) - is_zero_centred

    add_conv_weights("conv1", "bn1", 3, 64, 7)
    for stage, (stage_channels, filters) in enumerate(((64, 64), (64, 128), (128, 256), (256, 512)), start=1):
        if stage > 1:
            add_conv_weights(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", stage_channels, filters, 1)
        for block, block_channels in ((f"layer{stage}.0", stage_channels), (f"layer{stage}.1", filters)):
            add_conv_weights(f"{block}.conv1", f"{block}.bn1", block_channels, filters, 3)
            add_conv_weights(f"{block}.conv2", f"{block}.bn2", filters, filters, 3)
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    safetensors.numpy.save_file({name: value.astype("float32") for name, value in weights.items()}, path)
    return path
