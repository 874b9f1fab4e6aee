"""The mathematics behind probabilities, thresholds, intervals, metrics and unfamiliar images."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeCV
from sklearn.metrics import average_precision_score, r2_score

from selftaught.evaluation import calibration
from selftaught.evaluation.comparison import balanced_mean
from selftaught.evaluation.credits import average_precision_credits, r2_credits
from selftaught.features.familiar import familiarity_of
from selftaught.features.regression import PENALTIES, fit_values
from selftaught.features.spreading import Graph


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


@pytest.mark.parametrize("error", [0.25, 3])
def test_sharpness_undoes_too_much_or_too_little_confidence(error, rng):
    logits = 2 * torch.randn(3000, 4)
    targets = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert calibration.sharpness(error * logits[None], targets) == pytest.approx(1 / error, rel=0.1)


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = torch.eye(2).repeat(3, 1)
    assert (calibration.sharpness(logits[None], logits.argmax(1)) * logits).softmax(1).max() < 0.95


def test_slope_and_shifts_are_recovered_despite_blanks(rng):
    logits, shifts = torch.randn(4000, 2), torch.tensor([-2.0, 1.0])
    marks = torch.bernoulli((2 * logits + shifts).sigmoid())
    marks[::2, 1] = torch.nan
    slope, found = calibration.slope_and_shifts(logits[None], marks)
    assert slope == pytest.approx(2, rel=0.1) and found == pytest.approx(shifts, abs=0.2)


@pytest.mark.parametrize(("recall", "labels"), [(0.95, 45), (0.95, 300), (0.8, 40)])
def test_a_threshold_keeps_its_promise_nine_times_in_ten(recall, labels, rng):
    kept = [1 - calibration.threshold_for(recall, rng.random((1, labels))) >= recall for _ in range(1000)]
    assert 0.88 < np.mean(kept) < 0.96


def test_the_labels_that_a_promise_needs():
    assert calibration.labels_to_promise(0.95) == 45
    assert calibration.promised_by(44) < 0.95 < calibration.promised_by(45)


@pytest.mark.parametrize("labels", [9, 49])
def test_a_margin_covers_nine_new_errors_in_ten(labels, rng):
    covered = [calibration.margin(rng.uniform(-1, 1, (1, labels))) for _ in range(1000)]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.01)


def test_credits_are_the_metric_plus_each_images_influence(rng):
    truth = (rng.random(30) < 0.4).astype(float)
    scores = (truth + rng.normal(size=30)).round(1)  # with ties
    for credits, metric in ((average_precision_credits, average_precision_score), (r2_credits, r2_score)):
        value = metric(truth, scores)
        nudged = np.array([metric(truth, scores, sample_weight=1 + 1e-6 * row) for row in np.eye(30)])
        np.testing.assert_allclose(credits(scores, truth), value + 30 * (nudged - value) / 1e-6, atol=1e-3)
    blanked = np.where(np.arange(30) < 10, np.nan, truth)
    expected = average_precision_score(truth[10:], scores[10:])
    assert average_precision_credits(scores, blanked).mean() == pytest.approx(expected)


def test_the_error_of_average_precision_matches_the_spread_of_repeats(rng):
    truths = (rng.random((200, 300)) < 0.3).astype(float)
    credits = [average_precision_credits(truth + rng.normal(size=300), truth) for truth in truths]
    values, errors = zip(*(balanced_mean(each, np.zeros(300), np.arange(300)) for each in credits), strict=True)
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.2)


@pytest.mark.parametrize("count", [12, 60])
def test_each_column_is_fitted_to_its_known_rows_as_scikit_learn_would(count, rng):
    x = torch.randn(count, 16)
    values = 500 + (x[:, :3] + torch.randn(count, 3)) * torch.tensor([1e-1, 1, 100])
    values[::3, 1] = torch.nan
    for column, found in zip(values.T, fit_values(x, values)(x).T, strict=True):
        known = x[~column.isnan()].double()
        ridge = RidgeCV((PENALTIES * len(known) * known.var(0, correction=0).sum()).numpy())
        np.testing.assert_allclose(found, ridge.fit(known, column[~column.isnan()].double()).predict(x), rtol=1e-4)


def test_unlabelled_images_improve_a_head_for_values(rng):
    clusters = torch.arange(600) % 4
    x = F.normalize(4 * F.one_hot(clusters, 48) + torch.randn(600, 48))
    values, rows, graph = clusters[:, None].float(), torch.arange(12), Graph(x, [48])
    plain = fit_values(x[rows], values[rows])(x)
    assert (graph.head_for_values(rows, values[rows], rows[:0])(x) - values).std() < 0.95 * (plain - values).std()
    torch.testing.assert_close(graph.head_for_values(rows, values[rows], torch.arange(12, 600))(x), plain)


@pytest.mark.parametrize(("images", "strays"), [(20, 0), (2000, 0), (500, 4)])
def test_foreign_images_are_unfamiliar_even_if_a_few_were_in_the_folder(images, strays, rng):
    own, foreign = 1 + 0.5 * torch.randn(3000, 32), torch.randn(200, 32)
    layer = familiarity_of(torch.cat([own[:images], foreign[:strays]]), labelled=10)
    assert layer(own[2000:]).float().mean() < 0.02 and layer(foreign[strays:]).float().mean() > 0.99
