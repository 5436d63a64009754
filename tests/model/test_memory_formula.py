"""The formula's activations are what autograd really saves, for layers of several kinds."""

import pytest
import torch

from treadle.distributed.layout import Layout
from treadle.model.memory import formula
from treadle.model.memory.sizes import model_sizes
from treadle.model.preparing.build import Storage

import tiny

TOKENS = 64


def saved_by_autograd(model):
    """Return the bytes that a stock forward pass through the layers saves, without the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        graph = model.base_model(torch.arange(TOKENS)[None], use_cache=False)
    assert graph.last_hidden_state.requires_grad
    return sum(saved.values())


def model_with(family, layers):
    model = tiny.model(family, num_hidden_layers=layers, layer_types=["full_attention"] * layers)
    model.eval()  # without dropout
    model.set_attn_implementation("sdpa")  # like treadle's attention, it saves no matrix of scores
    model.storage = Storage()
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "mixtral", "gpt2"])
def test_a_stock_layer_saves_what_the_formula_says(family):
    two_more_layers = saved_by_autograd(model_with(family, 4)) - saved_by_autograd(model_with(family, 2))
    settings = formula.PassSettings(itemsize=4, layer_code="stock", checkpointing=False, layout=Layout())
    by_formula = formula.layer_bytes_per_token(model_sizes(model_with(family, 2)), settings)
    assert by_formula == pytest.approx(two_more_layers / 2 / TOKENS, rel=0.15)
