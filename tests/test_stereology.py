"""The counting frame, the fractionator, and the steps between the network and the count."""

import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from volproc.kernels.grey import Preprocessing, correlation_weights
from volproc.kernels.neuron_scores import paper_scores, score_neurons
from volproc.kernels.neurons import Limits, Neuron, find_neurons, paint_labels
from volproc.kernels.stereology import (
    Disector,
    Frame,
    fractionator,
    gundersen_ce,
    number_weighted_thickness_um,
)
from volproc.simulate.brightfield import Animal, Protocol

STEPS = st.tuples(st.integers(-1, 1), st.integers(-1, 1), st.integers(1, 9))


def walk(steps, size=64):
    """A winding line: hooks, spirals and loops, which are as concave as shapes get."""
    mask, y, x = np.zeros((size, size), bool), size // 2, size // 2
    mask[y, x] = True
    for dy, dx, length in steps:
        for _ in range(length):
            y, x = np.clip([y + dy, x + dx], 0, size - 1)
            mask[y, x] = True
    return mask


@given(st.lists(STEPS, max_size=25), st.integers(3, 20), st.integers(3, 20), st.integers(0, 19))
def test_frames_that_tile_a_plane_count_each_shape_once(steps, height, width, shift):
    outline = Neuron.from_mask(walk(steps), 0).outline
    frames = [
        Frame(top, left, top + height, left + width)
        for top in range(-shift, 64, height)
        for left in range(-shift, 64, width)
    ]
    assert sum(frame.counts(outline) for frame in frames) == 1


@given(st.lists(STEPS, max_size=25), st.integers(15, 35), st.integers(15, 35))
def test_the_frame_follows_the_exclusion_line_as_it_is_drawn(steps, top, left):
    mask, frame = ndimage.binary_fill_holes(walk(steps)), Frame(top, left, top + 14, left + 11)
    line = np.zeros_like(mask)
    line[: frame.bottom + 1, frame.left - 1] = True
    line[frame.bottom, frame.left - 1 : frame.right] = True
    line[frame.bottom :, frame.right - 1] = True
    inside = mask[frame.top : frame.bottom, frame.left : frame.right].any()
    assert frame.counts(Neuron.from_mask(mask, 0).outline) == (inside and not mask[line].any())


def disector(count, thickness_um=20.0):
    return Disector(count, 6, 200 * 200, 50 * 50, 8, thickness_um)


def test_the_estimate_is_the_count_over_the_three_fractions():
    parts = fractionator([[disector(3), disector(0)], [disector(0)], [disector(7)]])
    assert parts == pytest.approx([q / (1 / 6 * 1 / 16 * 8 / 20) for q in (3, 0, 7)])


def test_thickness_is_weighted_by_number_and_stands_in_where_it_was_not_measured():
    measured = [disector(1, 10.0), disector(3, 30.0), disector(0, 99.0)]
    assert number_weighted_thickness_um(measured) == 25
    assert fractionator([[*measured, disector(4, None)]]) == pytest.approx([8 * 6 * 16 * 25 / 8])


def test_an_excluded_stack_shrinks_the_sampled_area():
    assert fractionator([[disector(2), disector(4), None], [None]]) == pytest.approx([2160, 720])


def test_the_coefficient_of_error_needs_three_sections_and_a_count():
    assert math.isnan(gundersen_ce([5, 9]))
    assert math.isnan(gundersen_ce([0, 0, 0]))
    assert gundersen_ce([10, 0, 10, 10], 0) > gundersen_ce([10, 10, 10], 0)  # a zero is a count


def test_sampling_simulated_animals_recovers_their_totals():
    protocol = Protocol(sections=3, section_interval=2, region_um=420, grid_step_um=90)
    frame, estimated, true = Frame.centred(256, 256, 200), 0.0, 0
    for seed in range(6):
        animal = Animal(seed, protocol)
        cells = [neuron for site in animal.sites for neuron in animal.truth(site)]
        count = sum(0 < cell.plane < 4 and frame.counts(cell.outline) for cell in cells)
        sampled = Disector(count, 2, 90**2, frame.area_px * 0.33**2, 6, animal.thickness_um)
        estimated, true = estimated + fractionator([[sampled]])[0], true + animal.total
    assert estimated / true == pytest.approx(
        1, abs=0.06
    )  # about 1,200 are counted, so the error is under 3%


def planes(*discs):
    """Probabilities with (z, y, x, radius, value) discs."""
    stack = np.zeros((5, 100, 100), np.float32)
    for z, y, x, radius, value in discs:
        cv2.circle(stack[z], (x, y), radius, value, cv2.FILLED)
    return stack


def test_small_blobs_are_dropped_with_a_lower_limit_at_the_edge():
    found = find_neurons(planes((0, 50, 50, 10, 1), (2, 50, 3, 12, 1), (4, 0, 50, 9, 1)), Limits())
    assert [neuron.plane for neuron in found] == [2]


def test_blobs_merge_into_the_bigger_only_from_the_next_plane():
    stack = planes((0, 50, 50, 14, 1), (2, 50, 50, 15, 0.6), (3, 50, 55, 15, 0.9))
    first, merged = find_neurons(stack, Limits())
    assert (first.plane, merged.plane) == (0, 3)
    assert merged.area_px == stack[2:].any(axis=0).sum()


def test_a_faint_blob_does_not_link_two_cells():
    stack = planes((0, 50, 50, 15, 1), (1, 50, 50, 14, 0.6), (2, 50, 50, 15, 1))
    assert [neuron.plane for neuron in find_neurons(stack, Limits())] == [0, 2]


@pytest.mark.parametrize(
    ("limits", "count"),
    [(Limits(), 1), (Limits(max_area_px=900), 2), (Limits(min_merge_overlap=0.3), 2)],
)
def test_neighbours_are_not_merged_past_the_limits(limits, count):
    assert len(find_neurons(planes((1, 50, 35, 15, 1), (2, 50, 60, 15, 1)), limits)) == count


def test_holes_are_filled_and_streaks_are_dropped():
    stack = planes((0, 50, 50, 20, 1), (0, 50, 50, 12, 0))
    stack[3, 10:18, 5:95] = 1
    found = find_neurons(stack, Limits())
    assert np.array_equal(paint_labels(found, stack.shape), planes((0, 50, 50, 20, 1)))


def test_matching_is_one_to_one_in_any_plane_within_ten_pixels():
    def cell(z, y, x):
        return Neuron.from_mask(planes((0, y, x, 10, 1))[0] > 0, z)

    assert score_neurons([cell(0, 50, 30)], [cell(4, 50, 50)]).matched == 1
    assert score_neurons([cell(0, 50, 30)], [cell(0, 50, 51)]).matched == 0
    # Taking the nearest first would leave one of these unmatched.
    crossed = score_neurons([cell(0, 50, 40), cell(0, 50, 62)], [cell(0, 50, 45), cell(0, 50, 25)])
    assert crossed.matched == 2
    scores = paper_scores(score_neurons([cell(1, 50, 50)], [cell(0, 50, 50), cell(3, 52, 50)]))
    expected = {"count_error_percent": 50, "accuracy": 0.5, "precision": 1, "recall": 0.5}
    assert scores == pytest.approx({**expected, "f1": 2 / 3})


def test_grey_weights_favour_the_channel_that_a_stain_darkens():
    stain = np.random.default_rng(0).exponential(0.5, (5000, 1))
    noise = np.random.default_rng(1).normal(0, 0.02, (5000, 3))
    weights = correlation_weights(0.9 * np.exp(-stain * [0.1, 0.5, 1.0]) + noise)
    assert sum(weights) == pytest.approx(1)
    assert weights[2] > weights[0]


def test_the_lamp_and_the_bit_depth_do_not_change_the_input():
    stack = np.random.default_rng(0).integers(20, 200, (3, 5, 33, 47), np.uint8)
    prepare = Preprocessing((0.2, 0.3, 0.5), binning=2)
    assert prepare(stack).shape == (5, 17, 24)
    np.testing.assert_allclose(prepare(stack.astype(np.uint16) * 16), prepare(stack), atol=1e-5)
