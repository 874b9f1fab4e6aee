"""Each loss against a version written with loops, in value and gradient."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from selftaught.losses import cross_entropy, feature_match, multiview_nce, nt_xent, soft_labels


def affinity(a, b, temperature):
    return (a @ b / a.norm() / b.norm() / temperature).exp()


def slow_nt_xent(z, temperature):
    places = [(v, i) for v in range(z.shape[0]) for i in range(z.shape[1])]
    terms = []
    for me in places:
        others = {other: affinity(z[me], z[other], temperature) for other in places if other != me}
        terms += [-(value / sum(others.values())).log() for other, value in others.items() if other[1] == me[1]]
    return sum(terms) / len(terms)


def slow_multiview(z, temperature):
    views, batch, _ = z.shape
    terms = []
    for v in range(views):
        targets = [sum(z[u, i] / z[u, i].norm() for u in range(views) if u != v) for i in range(batch)]
        for i in range(batch):
            scores = [affinity(z[v, i], target, temperature) for target in targets]
            terms.append(-(scores[i] / sum(scores)).log())
    return sum(terms) / len(terms)


@pytest.mark.parametrize(("fast", "slow"), [(nt_xent, slow_nt_xent), (multiview_nce, slow_multiview)])
@given(views=st.integers(2, 4), batch=st.integers(2, 5), temperature=st.floats(0.05, 1), seed=st.integers(0, 99))
def test_value_and_gradient(fast, slow, views, batch, temperature, seed):
    z = torch.randn(views, batch, 7, dtype=torch.double, generator=torch.Generator().manual_seed(seed)).requires_grad_()
    ours, theirs = fast(z, temperature), slow(z, temperature)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, z), torch.autograd.grad(theirs, z))


@pytest.mark.parametrize(("loss", "chance"), [(nt_xent, math.log(15)), (multiview_nce, math.log(8))])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_identical_and_zero_vectors(loss, chance, dtype):
    z = torch.ones(2, 8, 16, dtype=dtype)
    assert loss(z, 0.05).item() == pytest.approx(chance, abs=1e-4)
    z[0, 0] = 0
    value = loss(z.requires_grad_(), 0.05)
    assert value.dtype == torch.float32 and value.isfinite()
    assert torch.autograd.grad(value, z)[0].isfinite().all()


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
