"""Label errors and Grad-CAM heat maps."""

import numpy as np
import pytest
from helpers import make_noise

import satclf
from satclf import data, models
from satclf.eval import grad_cam, label_errors


def test_label_errors_ranks_flipped_labels_first(fit_result, unseen_chips):
    labels = unseen_chips.labels.copy()
    labels[::20] = (labels[::20] + 1) % 4
    top_rows = label_errors(fit_result.model, unseen_chips.with_labels(labels, unseen_chips.classes)).head(12)
    assert (top_rows.index % 20 == 0).mean() >= 0.75


@pytest.mark.parametrize("architecture", [name for name in models.ARCHITECTURES if name != "pixel"])
def test_grad_cam_supports_every_architecture(architecture, random_resnet18):
    options = {"backbone": random_resnet18, "stages": 1} if architecture == "pretrained" else {}
    heat_maps = grad_cam(models.build(architecture, (40, 36, 2), 2, **options), make_noise((3, 40, 36, 2)))
    assert heat_maps.shape == (3, 40, 36)
    assert 0 <= heat_maps.min() <= heat_maps.max() == 1


def test_grad_cam_highlights_discriminative_region():
    pixels, labels = make_noise((64, 48, 48, 3)) // 4, np.arange(64) % 2
    pixels[1::2, 4:16, 4:16] = 255
    chips = data.from_arrays(pixels, labels)
    heat_maps = grad_cam(satclf.train.fit("compact", chips, epochs=4, verbose=False).model, chips[1::2], "1")
    assert heat_maps[:, :24, :24].mean() > 2 * heat_maps[:, 24:, 24:].mean()
