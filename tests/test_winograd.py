import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from selftaught.engine import winograd


@given(st.integers(1, 5), st.integers(1, 13), st.integers(1, 13), st.sampled_from([2, 4]))
def test_values_and_gradients_against_conv2d(count, height, width, m):
    generator = torch.Generator().manual_seed(0)
    x, weight, gradient = (
        torch.randn(shape, generator=generator).requires_grad_()
        for shape in ((count, 5, height, width), (7, 5, 3, 3), (count, 7, height, width))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "CHUNK", 7)
        ours, theirs = (
            (y, *torch.autograd.grad(y, (x, weight), gradient))
            for y in (winograd.Winograd.apply(x, weight, m), F.conv2d(x, weight, padding=1))
        )
    assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_it_is_used_only_inside_the_block():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1, bias=False), nn.ReLU(inplace=True), nn.Conv2d(64, 64, 3, 1, 1))
    x = torch.randn(8, 64, 8, 8)
    direct = net(x)
    with winograd.winograd(net):
        fast = net(x)
    fast.sum().backward()
    assert_close(fast, direct, atol=1e-4, rtol=0)
    assert not torch.equal(fast, direct) and torch.equal(net(x), direct)
