"""Every loss that lightly also has equals lightly's, in value and gradient, as each method computes it in a step.

A factor is a difference on purpose, which docs/methods.md lists.
"""

import os

import pytest
import torch
import torch.nn.functional as F
from samples import method_for
from torch.testing import assert_close

from selftaught.losses.spread import koleo, lejepa
from selftaught.losses.vectors import unit

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it calls home
lightly = pytest.importorskip("lightly.loss")

BATCH, WIDTH = 6, 8
IMAGES = {"index": torch.arange(BATCH), "seeds": torch.arange(BATCH)}
LATE = torch.tensor(0.9)  # prototypes are thawed, and temperatures warm


def small(name, **settings):
    return method_for(name, BATCH, size=8, hidden_width=8, output_width=WIDTH, **settings)


def rows(views, width=WIDTH):
    return torch.randn(views, BATCH, width, requires_grad=True)


def assert_equal(ours, theirs, *inputs):
    assert_close(ours, theirs.reshape(()), rtol=1e-4, atol=1e-5)
    assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs), rtol=1e-3, atol=1e-5)


def with_queue(queue, temperature):
    loss = lightly.NTXentLoss(temperature, tuple(queue.keys.shape))
    loss.memory_bank.bank.copy_(queue.keys)
    return loss


def test_simclr():
    method, z = small("simclr", temperature=0.3), rows(2)
    assert_equal(method.loss((z, z), IMAGES, LATE), lightly.NTXentLoss(0.3)(*z), z)


def test_moco():
    method, queries, keys = small("moco-v2"), rows(1), rows(1).detach()
    theirs = with_queue(method.queue, 0.2)(queries[0], keys[0])
    assert_equal(method.loss((queries, keys), IMAGES, LATE), theirs, queries)


def test_densecl():
    method, queries, cells = small("densecl"), rows(1), rows(4)
    keys, cell_keys = rows(1).detach(), rows(4).detach()
    whole = with_queue(method.queue, 0.2)(queries[0], keys[0])
    dense = with_queue(method.dense_queue, 0.2)(cells.flatten(0, 1), cell_keys.flatten(0, 1))
    assert_equal(
        method.loss((queries, keys, cells, cell_keys, None), IMAGES, LATE), (whole + dense) / 2, queries, cells
    )


def test_nnclr_takes_lightlys_neighbours_and_the_papers_negatives():
    from lightly.models.modules import NNMemoryBankModule

    method, predictions, z = small("nnclr"), rows(2), rows(2).detach()
    bank = NNMemoryBankModule(tuple(method.queue.keys.shape))
    bank.bank.copy_(method.queue.keys)
    pairs = (bank(z[0], update=False), predictions[1]), (bank(z[1], update=False), predictions[0])
    theirs = sum(F.cross_entropy(near @ unit(others).T / 0.1, IMAGES["index"]) for near, others in pairs) / 2
    assert_equal(method.loss((predictions, z), IMAGES, LATE), theirs, predictions)


@pytest.mark.parametrize(("name", "factor", "offset"), [("simsiam", 1, 0), ("byol", 4, 4)])
def test_negative_cosine(name, factor, offset):
    method, predictions, z = small(name), rows(2), rows(2).detach()
    theirs = sum(map(lightly.NegativeCosineSimilarity(), predictions, z.flip(0))) / 2
    assert_equal(method.loss((predictions, z), IMAGES, LATE), factor * theirs + offset, predictions)


@pytest.mark.parametrize(
    ("name", "theirs", "factor"), [("barlow-twins", "BarlowTwins", 1 / WIDTH), ("vicreg", "VICReg", 1)]
)
def test_decorrelation(name, theirs, factor):
    method, z = small(name), rows(2)
    options = {"lambda_param": method.settings.redundancy} if name == "barlow-twins" else {}
    assert_equal(method.loss(z, IMAGES, LATE), factor * getattr(lightly, f"{theirs}Loss")(**options)(*z), z)


@pytest.mark.parametrize("queue", [0, 10])
def test_swav(queue):
    method, z = small("swav", queue=queue), rows(3)
    for stored in method.queues:
        stored.owners.fill_(0)
    scores, earlier = unit(z) @ method.prototypes.T, [stored.keys @ method.prototypes.T for stored in method.queues]
    theirs = lightly.SwaVLoss()(list(scores[:2]), list(scores[2:]), earlier)
    assert_equal(method.loss((z, z[:2]), IMAGES, LATE), theirs, z, method.prototypes)


def scores_of(method, z):
    return unit(z) @ unit(method.prototypes.weight).T


def test_dino_and_its_centre():
    method, z, targets = small("dino", prototypes=16), rows(3), rows(2).detach()
    loss = lightly.DINOLoss(16)
    for _ in range(2):  # the second time, the centre has moved
        theirs = loss(list(scores_of(method, targets).detach()), list(scores_of(method, z)), teacher_temp=0.04)
        assert_equal(method.loss((z, targets), IMAGES, LATE), theirs, z, method.prototypes.weight)
        with torch.no_grad():
            method.commit((z, targets), IMAGES, LATE)


def test_ibot_and_its_centres():
    method, z, patches = small("ibot", prototypes=16), rows(3), rows(4)
    targets, patch_targets, hidden = rows(2).detach(), rows(4).detach(), torch.rand(4, BATCH) < 0.6
    outputs = z, targets, patches, patch_targets, hidden.float(), None
    mask = torch.cat([hidden.T, torch.zeros_like(hidden.T)]).view(-1, 2, 2)  # the second view has no mask
    whole_loss, patch_loss = lightly.DINOLoss(16), lightly.IBOTPatchLoss(16)
    for _ in range(2):
        teacher, student = (scores_of(method, x).transpose(0, 1)[hidden.T] for x in (patch_targets, patches))
        whole = whole_loss(list(scores_of(method, targets).detach()), list(scores_of(method, z)), teacher_temp=0.07)
        theirs = whole + patch_loss(teacher.detach(), student, mask, teacher_temp=0.07)
        assert_equal(method.loss(outputs, IMAGES, LATE), theirs, z, patches, method.prototypes.weight)
        with torch.no_grad():
            method.commit(outputs, IMAGES, LATE)


def test_dinov2s_sinkhorn():
    method, targets, present = small("dinov2", prototypes=16), rows(4).detach(), torch.rand(4, BATCH) < 0.6
    theirs = lightly.swav_loss.sinkhorn(scores_of(method, targets)[present], epsilon=0.07)
    assert_close(method.assign(targets, None, present.float(), torch.tensor(0.07))[present], theirs)


def test_koleo():
    z = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(0)).requires_grad_()
    assert_equal(koleo(z), lightly.KoLeoLoss()(z), z)


def test_lejepa():
    if not hasattr(lightly, "LeJEPALoss"):
        pytest.skip("this lightly has no LeJEPA")
    torch.manual_seed(0)
    z, state = rows(4), torch.get_rng_state()
    directions = torch.randn(WIDTH, 32).T
    torch.set_rng_state(state)  # so that it draws the same
    theirs = lightly.LeJEPALoss(0.05, sigreg_num_vectors=32)(global_proj=z[:2], local_proj=z[2:])
    assert_equal(lejepa(z, 2, directions, 0.05), theirs, z)
