import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from torch.testing import assert_close

from selftaught import evaluation
from selftaught.evaluation import knn, probes
from selftaught.evaluation.knn import recall_at
from selftaught.evaluation.splits import assign_folds, draw_per_class, group_units


def blobs(count, seed=0, width=20, classes=3, apart=0.6):
    labels = torch.arange(count) % classes
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(99)) * apart
    return centres[labels] + torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) + 1, labels


@pytest.mark.parametrize("k", [1, 5, 200])
def test_knn_against_a_count_by_hand(k, monkeypatch):
    monkeypatch.setattr(knn, "BLOCK", 1)
    (bank, labels), (queries, _) = blobs(12), blobs(40, seed=1)
    expected = []
    for query in queries:
        cosines = [
            (float(query @ row / query.norm() / row.norm()), int(y)) for row, y in zip(bank, labels, strict=True)
        ]
        votes = Counter()
        for cosine, label in sorted(cosines, reverse=True)[:k]:
            votes[label] += math.exp(cosine / 0.1)
        expected.append(votes.most_common(1)[0][0])
    assert evaluation.knn_predict(bank, labels, queries, k).tolist() == expected


def test_k_shrinks_with_few_labels():
    assert [knn.neighbours_for(torch.arange(count) % 10) for count in (10, 100, 50_000)] == [1, 5, 200]


@pytest.mark.parametrize("count", [15, 300])
def test_logistic_probe_against_scikit_learn(count, monkeypatch):
    monkeypatch.setattr(probes, "PENALTIES", (0.01,))
    x, labels = blobs(count)
    deviation = x.std(0, correction=0)
    scaled = ((x - x.mean(0)) / (deviation + 0.1 * deviation.mean())).double().numpy()
    theirs = LogisticRegression(C=1 / (0.01 * count), tol=1e-8, max_iter=1000).fit(scaled, labels).predict_proba(scaled)
    assert_close(evaluation.fit_logistic(x, labels, 3)(x).softmax(1), torch.tensor(theirs).float(), atol=5e-3, rtol=0)


def test_the_logistic_penalty_follows_the_data():
    x, labels = blobs(90, apart=0.0)
    assert evaluation.fit_logistic(x, labels, 3)(x).softmax(1).max() < 0.7  # nothing to learn, so no confidence
    x, labels = blobs(90, apart=3.0)
    assert evaluation.fit_logistic(x, labels, 3)(x).softmax(1).amax(1).min() > 0.99


def test_ridge_probe_against_refitting_without_each_row():
    x, labels = (part[[*range(12), 12, 15, 18]] for part in blobs(30))  # unbalanced
    rows, targets = x.double().numpy(), np.eye(3)[labels]
    share = 1 / np.bincount(labels)[labels] / 3
    total = share @ ((rows - share @ rows) ** 2).sum(1)
    best = (math.inf,)
    for penalty in total * np.logspace(-5, -0.5, 10):
        others = [np.arange(15) != row for row in range(15)]
        held = torch.tensor(
            np.concatenate([Ridge(penalty).fit(rows[o], targets[o], share[o]).predict(rows[~o]) for o in others])
        )
        for scale in np.logspace(0, 1.6, 17):
            best = min(best, (-(scale * held).log_softmax(1)[range(15), labels].numpy() @ share, penalty, scale))
    expected = best[2] * Ridge(best[1]).fit(rows, targets, share).predict(rows)
    assert_close(evaluation.fit_ridge(x, labels, 3)(x), torch.tensor(expected).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("width", [20, 700])
def test_many_classes_choose_the_ridge_penalty_on_a_sample(width, monkeypatch):
    (x, labels), (test, truth) = (blobs(600, seed, width, classes=100, apart=1.0) for seed in (0, 1))
    whole = evaluation.accuracy(evaluation.fit_ridge(x, labels, 100)(test).argmax(1), truth)
    sizes, losses = [], probes._losses
    monkeypatch.setattr(probes, "SCORES", 30_000)
    monkeypatch.setattr(probes, "_losses", lambda scores, *rest: sizes.append(scores.numel()) or losses(scores, *rest))
    sampled = evaluation.accuracy(evaluation.fit_ridge(x, labels, 100)(test).argmax(1), truth)
    assert max(sizes) == 30_000 and sampled == pytest.approx(whole, abs=0.02)


@pytest.mark.parametrize("fit", [evaluation.fit_logistic, evaluation.fit_ridge])
def test_probes_with_one_label_a_class_or_constant_features(fit):
    x, labels = blobs(3, apart=3.0)
    assert fit(x, labels, 3)(x).argmax(1).tolist() == [0, 1, 2]
    assert fit(torch.ones(9, 4), torch.arange(9) % 3, 3)(torch.ones(1, 4)).isfinite().all()


def test_more_labels_score_higher():
    curve = evaluation.few_label_curve(*blobs(60), *blobs(300, seed=1))
    assert [point.labels_per_class for point in curve] == [1, 3, 10, 20]
    assert curve[0].mean < curve[2].mean and curve[0].std > curve[2].std > 0


def test_health():
    noise = torch.randn(4000, 32, generator=torch.Generator().manual_seed(0))
    assert evaluation.spread(noise) == pytest.approx(1, abs=0.01)
    assert evaluation.spread(torch.ones(9, 32)) == pytest.approx(0, abs=1e-6)
    assert evaluation.effective_rank(torch.eye(32)[:7]) == pytest.approx(7, abs=1e-3)
    assert evaluation.effective_rank(noise[:, :2] @ noise[:2]) < 2.01


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["", "", "a", "b", "c"])), min_size=1, max_size=40))
def test_folds_keep_groups_whole_and_every_class_in_training(rows):
    labels, groups = (np.array(column) for column in zip(*rows, strict=True))
    fold = assign_folds(labels, group_units(groups), 3)
    assert all(len(set(fold[groups == name])) <= 1 for name in "abc")
    assert all(set(labels[fold != number]) == set(labels) for number in range(3))


def test_folds_and_draws_are_balanced():
    labels = np.arange(90) % 10
    fold = assign_folds(labels, np.arange(90), 3)
    assert set(Counter(zip(labels, fold, strict=True)).values()) == {3}
    rows = draw_per_class(labels[:-9], 9, np.random.default_rng(0))
    assert np.bincount(labels[rows]).tolist() == [9] + [8] * 9


def test_recall_by_hand():
    angles = torch.tensor([0, 1, 10, 30, 90, 180]).deg2rad()
    features, labels = torch.stack([angles.cos(), angles.sin()], dim=1), torch.tensor([0, 0, 1, 0, 1, 2])
    # The last has no image of its class to find. With the first two as copies, they must find the fourth.
    assert recall_at(features, labels, torch.arange(6), (1, 2, 4)) == {"1": 2 / 5, "2": 4 / 5, "4": 1}
    assert recall_at(features, labels, torch.tensor([0, 0, 2, 3, 4, 5]), (1, 2)) == {"1": 0, "2": 4 / 5}
