"""The CPU's matmuls with a 16-bit operand, against float64 products of the same rounded numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from treadle.model.cpu.matmul import add_matmul, linear, matmul, operand, padded_rows

HALF = torch.bfloat16


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_is_product(found, left, right):
    expected = left.to(HALF).double() @ right.to(HALF).double()
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 5, 32, 45])
def test_a_matmul_with_a_16_bit_operand_rounds_the_other_and_returns_float32(rows):
    x = noise(rows, 12)
    upstream = noise(rows, 7)
    weight = noise(7, 12).to(HALF)
    assert_is_product(matmul(x, weight.T), x, weight.T)
    assert_is_product(matmul(operand(x, HALF), weight.T), x, weight.T)
    assert_is_product(matmul(weight, operand(x, HALF).T), weight, x.T)
    assert_is_product(matmul(upstream.T, operand(x, HALF)), upstream.T, x)
    assert_is_product(matmul(operand(upstream, HALF).T, x), upstream.T, x)
    assert_is_product(matmul(operand(upstream, HALF).T, operand(x, HALF)), upstream.T, x)


def test_a_sum_of_16_bit_matmuls_is_kept_in_float32():
    total = torch.full((1, 1), 4096.0)
    add_matmul(total, torch.ones(1, 1), torch.ones(1, 1, dtype=HALF))
    assert total.item() == 4097


def test_autocast_does_not_round_a_matmul_of_two_float32_operands():
    with torch.autocast("cpu", HALF):
        assert matmul(torch.full((1, 1), 257.0), torch.ones(1, 1)).item() == 257


def test_rows_are_padded_to_few_heights_and_by_little():
    assert len({padded_rows(rows) for rows in range(1, 1025)}) < 40
    assert all(rows <= padded_rows(rows) <= 1.07 * rows for rows in range(480, 9000))


def test_linear_gives_the_numbers_of_autocast_in_float32():
    x = noise(2, 5, 12).requires_grad_()
    weight = nn.Parameter(noise(7, 12).to(HALF).float())  # Any other weight is rounded stochastically.
    upstream = noise(2, 5, 7)
    with torch.autocast("cpu", HALF):
        found = linear(x, weight)
        expected = F.linear(x, weight).float()
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(found, [x, weight], upstream),
        torch.autograd.grad(expected, [x, weight], upstream),
        rtol=2**-7,
        atol=1e-5,
    )
