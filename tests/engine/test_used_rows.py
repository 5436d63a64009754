"""With a sparse gradient, AdamW passes over an embedding's unused rows, and every weight still gets torch's bits."""

import copy

import pytest
import torch
from torch import nn

from treadle.engine.engine import Engine
from treadle.engine.options import OptimOptions

# No token comes twice in a batch, so no order of summing can matter. The fifth batch brings most rows into use.
BATCHES = [[1, 2, 3], [3, 90, 7], [50], [2, 8], list(range(10, 70)), [99]]


def loss_of(table, tokens):
    return table(torch.tensor(tokens)).sin().sum()


def engine_for(table, **optim):
    options = OptimOptions(lr=0.1, schedule="constant", **optim)
    return Engine(table, loss_of, optim=options, device="cpu", precision="float32")


@pytest.mark.parametrize(("width", "weight_decay"), [(32, 0.0), (32, 0.1), (5, 0.0)])
def test_the_weights_are_those_of_dense_adamw_also_after_a_resume(width, weight_decay):
    table = nn.Embedding(100, width, sparse=True)
    dense = nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False)
    adamw = torch.optim.AdamW(dense.parameters(), lr=0.1, weight_decay=weight_decay, fused=True)
    engine = engine_for(table, clip_norm=0, weight_decay=weight_decay)
    for step, tokens in enumerate(BATCHES):
        if step == 3:
            state = copy.deepcopy(engine.state_dict())
            engine = engine_for(table, clip_norm=0, weight_decay=weight_decay)
            engine.load_state_dict(state)
        engine.run(tokens)
        engine.step()
        loss_of(dense, tokens).backward()
        adamw.step()
        adamw.zero_grad()
        assert torch.equal(table.weight, dense.weight)


def test_a_sparse_gradient_is_measured_and_clipped_as_a_dense_one():
    table = nn.Embedding(100, 32, sparse=True)
    dense = nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False)
    engines = [engine_for(module, clip_norm=0.5) for module in (table, dense)]
    for tokens in ([1, 2], [2, 2, 2, 5, 5], [5]):
        for engine in engines:
            engine.run(tokens)
        sparse_norm, dense_norm = (engine.step().grad_norms["model"] for engine in engines)
        assert sparse_norm == pytest.approx(dense_norm)
    torch.testing.assert_close(table.weight, dense.weight)
