"""Each sparse product against its naive dense twin, in values and gradients."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from unmix.core import hardware, nearest, ops

DEVICE = "cpu" if tiny.DEVICE.type == "mps" else tiny.DEVICE  # MPS has no float64


def problem(tokens, width, seed, n=8):
    torch.manual_seed(seed)
    shapes = [(tokens, n), (width, n), (width,), (width, n)]
    return [torch.randn(shape).to(DEVICE, torch.float64).requires_grad_() for shape in shapes]


def dense_top_k(z, k):
    return z.relu() * torch.zeros_like(z).scatter(1, z.topk(k).indices, 1)


@given(
    st.integers(1, 40),
    st.sampled_from([5, 64, 67, 1024, 1027]),
    st.integers(1, 5),
    st.booleans(),
    st.integers(0, 99),
)
def test_sparse_autoencoder_equals_dense(tokens, width, k, by_threshold, seed):
    x, encoder, bias, decoder = inputs = problem(tokens, width, seed)
    z, threshold = x @ encoder.T + bias, 3 * torch.rand(width).to(DEVICE)
    if by_threshold:
        selected, dense = ops.above(x, encoder, bias, threshold), z * (z > threshold)
    else:
        selected, dense = ops.top_k(x, encoder, bias, k), dense_top_k(z, k)
    codes = ops.attach(selected, x, encoder, bias)
    assert_close(codes.to_dense(), dense)
    assert_close(codes.l0(), (dense != 0).sum(1))

    def gradients(out, values):
        return out, torch.autograd.grad(out.sin().sum() + values.square().sum(), inputs)

    assert_close(
        gradients(ops.decode(codes, decoder), codes.values), gradients(dense @ decoder, dense)
    )


@pytest.mark.parametrize("guess", [0, 1, 7, 100])
@pytest.mark.parametrize("k", [3, 60])
def test_batch_top_k_is_exact_whatever_the_guess(k, guess):
    x, weight, bias, _ = problem(20, 64, 0)
    z = (x @ weight.T + bias).detach()
    expected = dense_top_k(z.view(1, -1), k * 20).view_as(z)
    assert_close(ops.batch_top_k(x, weight, bias, k, guess).to_dense(), expected)


def test_ranked_equals_topk_on_negative_products():
    queries, keys = torch.rand(9, 4), -torch.rand(1001, 4)
    assert_close(
        nearest.ranked(queries.to(DEVICE), keys.to(DEVICE), 5), tuple((queries @ keys.T).topk(5))
    )


def test_gradients_accumulate_in_place_across_chunks(monkeypatch):
    for module in (ops, hardware):
        monkeypatch.setattr(module, "chunk_bytes", lambda _: 1000)
    x, encoder, bias, decoder = inputs = problem(1100, 50, 0)
    once = torch.autograd.grad(
        (dense_top_k(x @ encoder.T + bias, 3) @ decoder).sin().sum()
        + decoder.norm(dim=1).sin().sum(),
        inputs,
    )
    for _ in range(3):
        codes = ops.attach(ops.top_k(x, encoder, bias, 3), x, encoder, bias)
        (ops.decode(codes, decoder).sin().sum() + ops.norms(decoder).sin().sum()).backward()
    assert_close([t.grad for t in inputs], [3 * grad for grad in once])


@pytest.mark.parametrize("shift", [0, -8, -100])
def test_bfloat16_selects_the_largest_of_its_own_products(shift):
    x, weight, bias, _ = (t.detach().float() for t in problem(30, 2048, 0))
    low = [t.bfloat16() for t in (x, weight, bias + shift)]
    found = ops.top_k(x, low[1], bias + shift, 8)
    expected = next(ops.products(*low)).relu().topk(8).values.float()
    assert_close(found.to_dense().topk(8).values, expected)
    assert (found.values > 0).all()
