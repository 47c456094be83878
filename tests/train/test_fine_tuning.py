import numpy as np
import pytest

import satclf
from satclf.train import linear_probe, model_setup
from satclf.train.fitting import FitConfig
from satclf.train.recipes import Workload


def test_linear_probe_classifies_before_any_step(colour_chips, random_resnet18):
    options = {"backbone": random_resnet18, "stages": 1, "freeze": True}
    model = satclf.models.pretrained(colour_chips.shape, colour_chips.classes, **options)
    chips = model_setup.adopt_input(model, colour_chips, standardise=True)
    linear_probe.initialise_classifier(model, chips, 16, seed=0)
    probabilities = np.asarray(model(chips.pixels().astype("float32")))
    assert probabilities[np.arange(len(chips)), chips.labels].min() > 0.9


@pytest.mark.parametrize(
    ("stored_run", "expected"),
    [
        ({}, (2, 12, 4)),
        ({"epochs": "2", "focus": "12", "segment_count": "4"}, (2, 12, 4)),
        ({"epochs": "3", "focus": "4", "segment_count": "1"}, (3, 4, 1)),  # As release 0.1 planned it.
    ],
)
def test_large_set_is_fine_tuned_briefly_unless_its_checkpoint_was_planned_longer(stored_run, expected):
    plan = FitConfig().create_plan(Workload(16_200, is_fine_tuning=True), stored_run)
    assert (plan.epochs, plan.focus, plan.segment_count) == expected
