import pytest

import satclf


@pytest.fixture(scope="session")
def unseen_chips():
    """Chips from the distribution of `pattern_chips`, with another seed. Tests must not modify them."""
    return satclf.data.synthetic(60, side=24, seed=5)
