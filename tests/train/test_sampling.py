import numpy as np
import pytest
from helpers import make_noise

from satclf import data
from satclf.data.orientation import apply_orientation
from satclf.train.recipes import Plan
from satclf.train.sampling import Sampler

LABELS = np.repeat([0, 1, 2], [90, 24, 6])
CHIPS = data.from_arrays(make_noise((120, 4, 4)), LABELS)


def create_sampler(**plan_options):
    return Sampler(CHIPS, Plan(1, 12, 1, None, **plan_options), seed=0)


def count_epoch_samples(sampler):
    return np.bincount(sampler.begin_segment()[0].ravel(), minlength=len(CHIPS))


def test_first_epoch_samples_every_chip_once():
    assert (count_epoch_samples(create_sampler(focus=4)) == 1).all()


def test_focus_oversamples_uncertain_but_not_mislabelled_chips():
    sampler = create_sampler(focus=4)
    label_probabilities = np.tile([0.95, 0.4, 0.01], 40)
    sampler.observe(np.arange(120), label_probabilities[:, None] * np.ones(3))
    sample_counts = sum(count_epoch_samples(sampler) for _ in range(50))
    confident, uncertain, mislabelled = sample_counts.reshape(40, 3).sum(axis=0)
    np.testing.assert_allclose([uncertain / confident, mislabelled / confident], [5, 1], rtol=0.15)


def test_eight_epochs_cover_all_eight_orientations():
    sampler = create_sampler()
    observed = set()
    for _ in range(8):
        for batch, orientations in zip(*sampler.begin_segment(), strict=True):
            sampler.observe(batch, np.ones((12, 3)))
            observed |= {apply_orientation(CHIPS.pixels([7]), index).tobytes() for index in orientations[batch == 7]}
    chip = CHIPS.pixels()[7]
    assert observed == {np.rot90(image, rotation).tobytes() for image in (chip, chip[::-1]) for rotation in range(4)}


def test_segments_fill_an_epoch_and_avoid_learned_chips():
    sampler, segments = create_sampler(focus=1000, segment_count=4), []
    for start_step in sampler.list_segment_starts(0):
        segments.append(batches := sampler.begin_segment(start_step)[0])
        sampler.observe(batches.ravel(), np.ones((batches.size, 3)))
    assert [len(batches) for batches in segments] == [2, 3, 2, 3]
    assert len(np.unique(np.concatenate(segments))) >= 115


@pytest.mark.parametrize("step", [2, 3, 9])
def test_restored_sampler_continues_within_and_between_segments(step):
    def run_steps(sampler, start_step, end_step):
        steps = []
        for start in sampler.list_segment_starts(start_step):
            for batch, orientations in zip(*sampler.begin_segment(start), strict=True):
                sampler.observe(batch, np.repeat(batch[:, None] / 120, 3, axis=1))
                steps.append([batch, orientations])
                if start_step + len(steps) == end_step:
                    return steps
        pytest.fail("The epoch ended early.")

    uninterrupted, interrupted, restored = (create_sampler(focus=12, segment_count=4) for _ in range(3))
    first_steps = run_steps(interrupted, 0, step)
    restored.set_state(interrupted.get_state())
    np.testing.assert_array_equal(first_steps + run_steps(restored, step, 10), run_steps(uninterrupted, 0, 10))
