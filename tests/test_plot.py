"""What each picture draws."""

import io

import jax
import numpy as np
import pytest

import decisionjax as dj

matplotlib = pytest.importorskip("matplotlib")
Figure = pytest.importorskip("matplotlib.figure").Figure

LOSS = [[0, 3], [10, 1]]
# These labels break a picture that takes them for mathematics or for hidden entries.
SNIFF = dj.Problem(
    [[0.8, 0.2], [0.2, 0.8]],
    LOSS,
    states=["fresh", r"$\stale$"],
    observations=["fine", "$^$"],
    actions=["_eat", "compost"],
)


@pytest.fixture(scope="module")
def solution():
    return dj.minimax(SNIFF)


def draw(picture, *args, **options):
    figure = Figure()
    ax = figure.subplots()
    assert picture(*args, ax=ax, **options) is ax
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return ax


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_path_peaks_at_the_least_favorable_prior():
    ax = draw(dj.plot.risk_path, SNIFF)
    x, y = ax.lines[0].get_data()
    assert (x[y.argmax()], y.max()) == pytest.approx((4 / 7, 13 / 7), abs=2e-3)
    assert legend(ax) == ["always _eat", "_eat, compost", "always compost"]
    assert ax.patches[1].get_x() == pytest.approx(3 / 39, abs=2e-3)


def test_path_matches_its_ends_by_label():
    ax = draw(dj.plot.risk_path, SNIFF, {r"$\stale$": 0.1, "fresh": 0.9}, [0, 1])
    assert ax.lines[0].get_xydata()[0] == pytest.approx([0.1, 0.82])


def test_triangle_colours_each_corner_by_its_action():
    ax = draw(dj.plot.risk_triangle, dj.Problem(None, 1 - np.eye(3), actions=list("abc")))
    image = ax.images[0].get_array()
    corners = [image[5, 20], image[5, -20], image[-20, 250]]
    assert legend(ax) == list("abc")
    np.testing.assert_allclose(corners, [p.get_facecolor() for p in ax.get_legend().get_patches()])


def test_triangle_shows_the_risk_by_colour_where_rules_are_many():
    ax = draw(dj.plot.risk_triangle, dj.Problem(0.2 + 0.4 * np.eye(3), 1 - np.eye(3)))
    assert ax.figure.axes[1].get_ylabel() == "Bayes risk"


def test_risk_curves(solution):
    ax = draw(dj.plot.risk_curves, SNIFF, {"_always": [0, 0]}, solution, points=[2, 1])
    assert ax.lines[0].get_xydata().tolist() == [[1, 10], [2, 0]]
    assert legend(ax) == ["_always", "minimax value 1.857"]


def test_the_priors_stems_read_true_on_their_axis(solution):
    ax = draw(dj.plot.prior_and_risk, SNIFF, solution)
    heights = np.array([stem[1, 1] for stem in ax.collections[0].get_segments()])
    np.testing.assert_allclose(heights * ax.child_axes[0].get_ylim()[1], [3 / 7, 4 / 7], 1e-4)


def test_rule_map(solution):
    ax = draw(dj.plot.rule_map, solution.rule)
    np.testing.assert_allclose(ax.images[0].get_array(), [[10 / 21, 0], [11 / 21, 1]], atol=1e-5)


def test_gap(solution):
    ax = draw(dj.plot.gap, solution)
    assert ax.get_yscale() == "log" and ax.lines[0].get_xdata()[-1] == solution.steps


def test_expected_losses_have_bands_and_switches():
    values = np.array([0.1, 0.2, 0.5])
    found = dj.mc.sweep(
        jax.random.bernoulli, LOSS, values, key=jax.random.key(0), states=[False, True], samples=99
    )
    ax = draw(dj.plot.expected_losses, values, found, [dj.mc.Switch(0.25, 0.2, 0.3, 0, 1, True)])
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(found.expected_losses[2, 0] + 2 * found.standard_errors[2, 0])
    assert legend(ax) == ["action 0", "action 1", "switch at 0.25"]


def test_reward_rate_marks_the_best_count():
    ax = draw(dj.plot.reward_rate, dj.mc.one_and_done(0.75, 0.01, 20))
    assert list(ax.lines[1].get_xdata()) == [9]


def test_wrong_input_is_named():
    with pytest.raises(ValueError, match="needs 3 states"):
        dj.plot.risk_triangle(SNIFF)
    with pytest.raises(ValueError, match="finite set of actions"):
        dj.plot.rule_map(dj.Rule(actions=[0.5, 1.5]))
    with pytest.raises(ValueError, match="sums to 2"):
        dj.plot.prior_and_risk(SNIFF, [1, 1], [0, 0])
