"""Each loss against a version written with loops, in value and gradient."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from selftaught.losses import contrastive, dictionary, pixels, siamese, spread, vectors
from selftaught.losses.contrastive import contrast
from selftaught.losses.supervised import cross_entropy, feature_match, soft_labels, supervised_contrastive


def cosine(a, b):
    return a @ b / a.norm() / b.norm()


def affinity(a, b, temperature):
    return (cosine(a, b) / temperature).exp()


def mean(terms):
    terms = list(terms)
    return sum(terms) / len(terms)


def for_each_view(z, term, similarity=cosine):
    """The mean of term(similarities to its partners, similarities to other images)."""
    places = [(v, i) for v in range(z.shape[0]) for i in range(z.shape[1])]
    return mean(
        term(
            [similarity(z[me], z[other]) for other in places if other != me and other[1] == me[1]],
            [similarity(z[me], z[other]) for other in places if other[1] != me[1]],
        )
        for me in places
    )


def slow_nt_xent(z, t, similarity=cosine):
    def term(near, far):
        return mean(-((s / t).exp() / sum((other / t).exp() for other in near + far)).log() for s in near)

    return for_each_view(z, term, similarity)


def mined(near, far):
    return [max([s for s in far if s < mean(near)] or [min(far)])]


def slow_logistic(z, t, choose=lambda near, far: far):
    def term(near, far):
        return -mean((s / t).sigmoid().log() for s in near) - mean((-s / t).sigmoid().log() for s in choose(near, far))

    return for_each_view(z, term)


def slow_triplet(z, margin, choose=lambda near, far: far):
    return for_each_view(z, lambda near, far: mean((n - p + margin).relu() for p in near for n in choose(near, far)))


def slow_invariant_spread(z, t):
    def term(near, far):
        total = sum((s / t).exp() for s in near + far)
        return -mean(((s / t).exp() / total).log() for s in near) - sum((1 - (s / t).exp() / total).log() for s in far)

    return for_each_view(z, term)


def slow_multiview(z, temperature):
    views, batch, _ = z.shape
    terms = []
    for v in range(views):
        targets = [sum(z[u, i] / z[u, i].norm() for u in range(views) if u != v) for i in range(batch)]
        for i in range(batch):
            scores = [affinity(z[v, i], target, temperature) for target in targets]
            terms.append(-(scores[i] / sum(scores)).log())
    return mean(terms)


def info_nce(z, t):
    index = torch.arange(z.shape[1])
    return dictionary.info_nce(z[0], z[1], index, z[-1].flip(1), index.flip(0), t)


def slow_info_nce(z, t):
    def term(i):
        others = [affinity(z[0, i], key.flip(0), t) for j, key in enumerate(z[-1]) if z.shape[1] - 1 - j != i]
        return -(affinity(z[0, i], z[1, i], t) / (affinity(z[0, i], z[1, i], t) + sum(others))).log()

    return mean(map(term, range(z.shape[1])))


def nce(z, t):
    return dictionary.noise_contrastive(z[0], z[1], z[-1], 50, dictionary.log_partition(z[0], z[-1], 50, t), t)


def slow_nce(z, t):
    total = 50 * mean(affinity(query, noise, t) for query in z[0] for noise in z[-1]).detach()

    def from_data(query, row):
        p = affinity(query, row, t) / total
        return p / (p + z.shape[1] / 50)

    return mean(
        -from_data(query, key).log() - sum((1 - from_data(query, noise)).log() for noise in z[-1])
        for query, key in zip(z[0], z[1], strict=True)
    )


def swapped(z, t):
    codes = [siamese.sinkhorn(vectors.unit(view), t, torch.ones(len(view), dtype=torch.bool)) for view in z[:2]]
    return siamese.across_views(siamese.soft_cross_entropy, z, codes)


def slow_swapped(z, t):
    def assign(view):
        q = (view / view.norm(dim=1, keepdim=True) / t).exp()
        q = q / q.sum()
        for _ in range(3):
            q = q / q.sum(0) / q.shape[1]
            q = q / q.sum(1, keepdim=True) / q.shape[0]
        return q * len(q)

    pairs = [(v, u) for v in range(len(z)) for u in range(2) if u != v]
    return mean(-(assign(z[u]) * (z[v].exp() / z[v].exp().sum(1, keepdim=True)).log()).sum(1).mean() for v, u in pairs)


def slow_barlow_twins(z, weight):
    a, b = ((view - view.mean(0)) / (view.var(0, correction=0) + 1e-5).sqrt() for view in z[:2])
    c = {(i, j): (a[:, i] * b[:, j]).mean() for i in range(a.shape[1]) for j in range(a.shape[1])}
    return sum((1 - value) ** 2 if i == j else weight * value**2 for (i, j), value in c.items())


def slow_vicreg(z, weight):
    width, loss = z.shape[2], 25 * ((z[0] - z[1]) ** 2).mean()
    for view in z[:2]:
        loss = loss + 20 / 2 * mean((1 - (column.var() + 1e-4).sqrt()).relu() for column in view.T)
        loss = (
            loss + weight * sum(view.T.cov()[i, j] ** 2 for i in range(width) for j in range(width) if i != j) / width
        )
    return loss


def slow_patch_error(z, _):
    return mean(
        mean((p - (x - row.mean()) / (row.var() + 1e-6).sqrt()) ** 2 for p, x in zip(guess, row, strict=True))
        for guess, row in zip(z[0], z[1], strict=True)
    )


def as_pictures(z):
    """Two batches of pictures, (batch, 3, 1, 2)."""
    return z[:2, :, :6].unflatten(2, (3, 1, 2))


def slow_depth(z, _):
    errors = z[0] - z[1]
    return mean(mean(d**2 for d in row) - mean(row) ** 2 for row in errors)


def slow_normals(z, _):
    a, b = as_pictures(z)
    return mean(1 - cosine(a[i, :, 0, x], b[i, :, 0, x]) for i in range(len(a)) for x in range(2))


def edges(z, _):
    return pixels.balanced_edges(as_pictures(z)[0], (torch.arange(6) < 2).view(1, 3, 1, 2).to(z.dtype)).mean()


def slow_edges(z, _):
    return mean(
        -2 * s.sigmoid().log() if n < 2 else -(1 - s.sigmoid()).log() for row in z[0] for n, s in enumerate(row[:6])
    )


def bins(z, share):
    nearest = torch.tensor([[2, 0], [1, 2]]).view(1, 2, 1, 2).expand(z.shape[1], -1, -1, -1)
    shares = torch.tensor([share, 1 - share]).view(1, 2, 1, 1)
    return pixels.rebalanced_bins(as_pictures(z)[0], nearest, shares, torch.tensor([5.0, 1, 3])).mean()


def slow_bins(z, share):
    def term(scores, weight, first, second):
        log_p = (scores.exp() / scores.exp().sum()).log()
        return -weight * (share * log_p[first] + (1 - share) * log_p[second])

    return mean(term(x[:, 0, 0], 3, 2, 1) + term(x[:, 0, 1], 5, 0, 2) for x in as_pictures(z)[0]) / 2


def slow_kl(z, _):
    return kl_divergence(Normal(z[0], (z[1] / 2).exp()), Normal(0, 1)).sum(1).mean()


def slow_koleo(z, _):
    rows = [row / row.norm() for row in z[0]]
    return -mean((min(torch.dist(a, b) for b in rows if b is not a) + 1e-8).log() for a in rows)


def directions_for(z):
    return torch.arange(2.0 * z.shape[2]).sin().view(2, -1).to(vectors.widen(z))


def slow_lejepa(z, share):
    def statistic(x):
        t = torch.arange(-16, 17, dtype=x.dtype) * 3 / 16
        gaussian = (-(t**2) / 2).exp()
        return len(x) * torch.trapezoid(
            (mean((1j * t * value).exp() for value in x) - gaussian).abs() ** 2 * gaussian, t
        )

    sigreg = mean(statistic(view @ direction / direction.norm()) for view in z for direction in directions_for(z))
    return (1 - share) * mean(((view - (z[0] + z[1]) / 2) ** 2).mean() for view in z) + share * sigreg


def supcon(z, t):
    return supervised_contrastive(z.flatten(0, 1), torch.arange(z.shape[0] * z.shape[1], device=z.device) % 3, t)


def slow_supcon(z, t):
    rows = z.flatten(0, 1)

    def term(i):
        scores = {j: affinity(rows[i], row, t) for j, row in enumerate(rows) if j != i}
        return [-(score / sum(scores.values())).log() for j, score in scores.items() if j % 3 == i % 3]

    return mean(mean(terms) for terms in map(term, range(len(rows))) if terms)


def by_rule(rule, mining=False, similarity="cosine"):
    def loss(z, t):
        return contrast(
            z, lambda near, far: rule(near, contrastive.semi_hard(near, far) if mining else far, t), similarity
        )

    return loss


# Each takes z (views, batch, width) and one number, such as a temperature.
LOSSES = {
    "nt-xent": (by_rule(contrastive.nt_xent), slow_nt_xent),
    "dot": (by_rule(contrastive.nt_xent, similarity="dot"), partial(slow_nt_xent, similarity=torch.dot)),
    "euclidean": (
        by_rule(contrastive.nt_xent, similarity="euclidean"),
        partial(slow_nt_xent, similarity=lambda a, b: -(torch.dist(a, b) ** 2) / 2),
    ),
    "nt-logistic": (by_rule(contrastive.nt_logistic), slow_logistic),
    "mined logistic": (by_rule(contrastive.nt_logistic, mining=True), partial(slow_logistic, choose=mined)),
    "triplet": (by_rule(contrastive.triplet), slow_triplet),
    "mined triplet": (by_rule(contrastive.triplet, mining=True), partial(slow_triplet, choose=mined)),
    "invaspread": (by_rule(contrastive.invariant_spread), slow_invariant_spread),
    "multiview": (contrastive.multiview_nce, slow_multiview),
    "info-nce": (info_nce, slow_info_nce),
    "nce": (nce, slow_nce),
    "cosine": (lambda z, _: siamese.negative_cosine(z[0], z[1]), lambda z, _: -mean(map(cosine, z[0], z[1]))),
    "swapped assignments": (swapped, slow_swapped),
    "barlow-twins": (lambda z, weight: siamese.barlow_twins(z[0], z[1], weight), slow_barlow_twins),
    "vicreg": (lambda z, weight: siamese.vicreg(z[0], z[1], 25, 20, weight), slow_vicreg),
    "koleo": (lambda z, _: spread.koleo(z[0]), slow_koleo),
    "lejepa": (lambda z, share: spread.lejepa(z, 2, directions_for(z), share), slow_lejepa),
    "supcon": (supcon, slow_supcon),
    "depth": (lambda z, _: pixels.scale_invariant(z[0], z[1]).mean(), slow_depth),
    "normals": (lambda z, _: pixels.normal_error(*as_pictures(z)).mean(), slow_normals),
    "edges": (edges, slow_edges),
    "colour bins": (bins, slow_bins),
    "kl": (lambda z, _: pixels.gaussian_kl(z[0], z[1]).mean(), slow_kl),
    "critic": (
        lambda z, _: (pixels.taken_for(True, z[0]) + pixels.taken_for(False, z[1])).mean(),
        lambda z, _: -(z[0].sigmoid() * (1 - z[1].sigmoid())).log().mean(),
    ),
    "patches": (lambda z, _: pixels.squared_error(z[0], pixels.standardise(z[1])).mean(), slow_patch_error),
}


def assert_alike(ours, theirs, z):
    assert_close(ours, theirs, rtol=1e-5, atol=1e-7)
    assert_close(torch.autograd.grad(ours, z), torch.autograd.grad(theirs, z), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", LOSSES)
@settings(max_examples=10)
@given(views=st.integers(2, 3), batch=st.integers(2, 4), number=st.floats(0.1, 1), seed=st.integers(0, 99))
def test_value_and_gradient(name, views, batch, number, seed):
    z = torch.randn(views, batch, 7, dtype=torch.double, generator=torch.Generator().manual_seed(seed)).requires_grad_()
    assert_alike(*(loss(z, number) for loss in LOSSES[name]), z)


@pytest.mark.parametrize("name", ["nt-xent", "euclidean", "mined triplet", "multiview", "info-nce", "nce"])
def test_a_large_batch_in_blocks(name, monkeypatch):
    z = torch.randn(2, 150, 7, dtype=torch.double, generator=torch.Generator().manual_seed(0)).requires_grad_()
    whole = LOSSES[name][0](z, 0.2)
    monkeypatch.setattr(vectors, "BLOCK", 1)
    assert_alike(LOSSES[name][0](z, 0.2), whole, z)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("zeros", [0, 1, 8])
def test_half_precision_identical_and_zero_vectors(name, dtype, zeros):
    z = torch.ones(2, 8, 16, dtype=dtype)
    z[0, :zeros] = 0
    value = LOSSES[name][0](z.requires_grad_(), 0.05)
    assert value.dtype == torch.float32 and value.isfinite()
    assert torch.autograd.grad(value, z)[0].isfinite().all()
    assert_close(value, LOSSES[name][0](z.float(), 0.05), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(("name", "chance"), [("nt-xent", math.log(15)), ("multiview", math.log(8))])
def test_identical_vectors_give_chance(name, chance):
    assert LOSSES[name][0](torch.ones(2, 8, 16), 0.05).item() == pytest.approx(chance, abs=1e-4)


def test_sinkhorn_ignores_absent_rows():
    scores = pair()[0]
    assert_close(
        siamese.sinkhorn(scores, 0.5, torch.arange(6) < 4)[:4], siamese.sinkhorn(scores[:4], 0.5, torch.arange(4) < 4)
    )


def pair(seed=0):
    return torch.randn(2, 6, 4, dtype=torch.double, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def same_value_and_gradient(ours, theirs, z):
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, z)[0][0], torch.autograd.grad(theirs, z)[0][0])


@given(st.floats(0.1, 5))
def test_soft_labels(temperature):
    z = pair()
    student, teacher = ((logits / temperature).exp() for logits in z)
    student, teacher = student / student.sum(1, keepdim=True), teacher / teacher.sum(1, keepdim=True)
    slow = temperature**2 * (teacher * (teacher / student).log()).sum() / 6
    same_value_and_gradient(soft_labels(z[0], z[1], temperature), slow, z)


def test_cross_entropy_leaves_out_rows_without_a_label():
    z, labels = pair(), [2, -1, 0, -1, -1, 3]
    slow = sum(row.exp().sum().log() - row[y] for row, y in zip(z[0], labels, strict=True) if y >= 0) / 3
    same_value_and_gradient(cross_entropy(z[0], torch.tensor(labels)), slow, z)
    assert cross_entropy(z[0], torch.full((6,), -1)) == 0


def test_feature_match():
    z = pair()
    slow = 1 - sum(affinity(a, b, 1).log() for a, b in zip(z[0], z[1] - z[1].mean(0), strict=True)) / 6
    same_value_and_gradient(feature_match(z[0], z[1] + 7), slow, z)
