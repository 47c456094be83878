import keras
import numpy as np
import pytest

from satclf.backend.optimisers import orthogonalise
from satclf.train import ConvMuon


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(288, 32), (16, 64)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_orthogonalise_approximates_polar_factor(dtype, shape, scale):
    matrix = np.random.default_rng(0).normal(size=shape).astype("float32") * scale
    left_vectors, _, right_vectors = np.linalg.svd(matrix, full_matrices=False)
    in_singular_basis = left_vectors.T @ orthogonalise(matrix, 3, dtype).numpy() @ right_vectors.T
    np.testing.assert_allclose(in_singular_basis, np.eye(min(shape)), atol=0.4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_orthogonalise_is_bounded_for_low_rank_matrix(dtype, rank):
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=(576, rank)) @ rng.normal(size=(rank, 128))).astype("float32")
    assert np.linalg.norm(orthogonalise(matrix, 3, dtype), 2) < 1.5


def test_kernel_updates_scale_with_initial_norm_and_biases_use_adam():
    rng = np.random.default_rng(0)
    initial = rng.normal(size=(3, 3, 8, 8)).astype("float32")
    gradients = [keras.ops.array(rng.normal(size=shape), "float32") for shape in (initial.shape, initial.shape, (4,))]
    small_kernel, large_kernel = map(keras.Variable, (initial, initial * 10))
    bias, expected_bias = map(keras.Variable, np.zeros((2, 4), "float32"))
    optimiser = ConvMuon.from_config(ConvMuon(0.01, kernel_ratio=5).get_config())
    optimiser.apply(gradients, [small_kernel, large_kernel, bias])
    keras.optimizers.Adam(0.01).apply(gradients[2:], [expected_bias])
    np.testing.assert_allclose(bias, expected_bias, rtol=1e-4)
    for kernel, initial_value in ((small_kernel, initial), (large_kernel, initial * 10)):
        relative_update = np.linalg.norm(kernel.numpy() - initial_value) / np.linalg.norm(initial_value)
        assert relative_update == pytest.approx(0.05, rel=0.35)
