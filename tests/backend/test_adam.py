import keras
import numpy as np
import pytest

from satclf.backend.optimisers import FusedAdam


@pytest.mark.parametrize("options", [{}, {"beta_1": 0.5, "epsilon": 0.1, "weight_decay": 0.1}, {"amsgrad": True}])
def test_fused_adam_matches_keras_adam(options):
    rng = np.random.default_rng(0)
    initial_value, gradients = rng.normal(size=(3, 4)), rng.normal(size=(5, 3, 4)).astype("float32")
    final_states = []
    for optimiser_class in (keras.optimizers.Adam, FusedAdam):
        optimiser, weight = optimiser_class(0.1, **options), keras.Variable(initial_value, dtype="float32")
        for gradient in gradients:
            optimiser.apply([keras.ops.convert_to_tensor(gradient)], [weight])
        final_states.append([weight.numpy(), *(variable.numpy() for variable in optimiser.variables)])
    for expected, actual in zip(*final_states, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
