"""The forms of the weights that the plain runner samples from: merged, packed, in 16 bits and in 8."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from treadle import fallbacks
from treadle.cli.generate import generate
from treadle.commands.loaded_model import LoadedModel
from treadle.errors import InputError
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.quantizing import quantize_to_int8
from treadle.inference.sampling.runners import direct, plain_form
from treadle.inference.sampling.runners.plain_form import PlainForm
from treadle.inference.sampling.runners.weights import SamplingCopy
from treadle.inference.sampling.sampler import Sampler
from treadle.model.cpu import int8, packed
from treadle.model.cpu.int8 import Int8Linear

import decoding
import tiny

TOKENIZER = tiny.tokenizer()
REQUESTS = [Request([1, 2, 3, 4, 5, 6, 7, 8 + seed // 2], seed) for seed in range(7)]
SAMPLING = Sampling(5)
WIDE = {"hidden_size": 64, "intermediate_size": 80}  # Layers with fewer than 64 outputs are not quantised.


def sample(sampler, requests=REQUESTS):
    """Return the completions, and the fast paths that have made them."""
    with fallbacks.recording_paths() as paths:
        return sampler.sample(requests, SAMPLING), paths


def with_random_vectors(model):
    """Give the norms and the biases values that would show if they were mixed up."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


@pytest.fixture
def packing(monkeypatch):
    """Pack weights on any CPU. oneDNN gets float32 copies of the 16-bit operands, and its result is rounded."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    pack = packed.pack_linear_weight
    multiply = packed.linear_with_packed_weight
    monkeypatch.setattr(packed, "is_usable", lambda dtype: True)
    monkeypatch.setattr(packed, "pack_linear_weight", lambda matrix, rows: pack(matrix.float(), rows=rows))
    monkeypatch.setattr(packed, "linear_with_packed_weight", lambda x, matrix: multiply(x.bfloat16().float(), matrix))


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.model("llama", attention_bias=True, mlp_bias=True),
        lambda: tiny.model("qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=1),
        pytest.param(lambda: tiny.model("qwen2"), marks=pytest.mark.wide),
        pytest.param(lambda: tiny.of_family("mistral"), marks=pytest.mark.wide),
    ],
)
def test_direct_decoding_gives_the_stock_logprobs(build):
    model = with_random_vectors(build())
    completions, paths = sample(Sampler(model, TOKENIZER))
    assert direct.PATH in paths
    assert decoding.gaps(model, REQUESTS, completions).max() < 1e-4


def test_a_model_that_direct_decoding_would_get_wrong_runs_its_own_forward():
    hooked = tiny.model()
    hooked.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    for model in (hooked, tiny.model(hidden_act="gelu")):
        completions, paths = sample(Sampler(model, TOKENIZER))
        assert "paged sampling" in paths
        assert decoding.gaps(model, REQUESTS, completions).max() < 1e-4


def test_only_an_adapter_is_worth_a_float32_copy():
    model = tiny.model()
    assert SamplingCopy(model, PlainForm.of(model), room=10**9).nbytes == 0
    adapted = decoding.with_lora(model, ["q_proj"])
    query_bytes = sum(layer.self_attn.q_proj.base_layer.weight.nbytes for layer in adapted.model.layers)
    assert SamplingCopy(adapted, PlainForm.of(adapted), room=10**9).nbytes == query_bytes
    assert SamplingCopy(adapted, PlainForm.of(adapted), room=query_bytes - 1).nbytes == 0


@pytest.mark.parametrize("room", [0, 10**9])
def test_each_call_samples_the_adapter_as_it_is_now(monkeypatch, room):
    monkeypatch.setattr(plain_form.budget, "kept_bytes", lambda device: room)
    model = decoding.with_lora(tiny.model("qwen2"))
    sampler = Sampler(model, TOKENIZER)
    for _ in range(2):
        completions, _ = sample(sampler)
        assert decoding.gaps(model, REQUESTS, completions).max() < 1e-4
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.1)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("kind", ["qwen2", pytest.param("gemma2", marks=pytest.mark.wide)])
@pytest.mark.parametrize("held_in_16_bits", [False, True])
def test_in_16_bits_the_sampler_is_nearer_to_float32_than_the_stock_model_is(request, kind, packs, held_in_16_bits):
    if packs:
        request.getfixturevalue("packing")
    exact = with_random_vectors(tiny.model(kind)).bfloat16().float()
    rounded = copy.deepcopy(exact).bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=not held_in_16_bits):
        sampler = Sampler(rounded if held_in_16_bits else exact, TOKENIZER)
        completions, paths = sample(sampler)
        page_bytes = sampler.page_bytes
    assert (packed.PATH in paths) == packs
    assert page_bytes == Sampler(exact, TOKENIZER).page_bytes  # Keys and values stay in float32.

    stock_errors = []
    for asked, reply in zip(REQUESTS, completions, strict=True):
        logprobs = [decoding.stock_logprobs(model, asked, reply.tokens) for model in (exact, rounded)]
        stock_errors.append((logprobs[0] - logprobs[1])[range(len(reply.tokens)), reply.tokens].abs())
    assert decoding.gaps(exact, REQUESTS, completions).mean() < torch.cat(stock_errors).mean()


def test_packing_keeps_an_adapter_that_is_smaller_than_the_rounding(packing):
    model = decoding.with_lora(tiny.model(hidden_size=128).bfloat16(), ["o_proj"])
    layer = model.model.layers[0].self_attn.o_proj
    layer.base_layer.weight.data.fill_(1.5)
    layer.lora_B["default"].weight.data *= 0.05
    update = layer.get_delta_weight("default").float()
    assert update.abs().max() < torch.finfo(torch.bfloat16).eps / 2
    copied = SamplingCopy(model, PlainForm.of(model), room=10**9)
    copied.refresh()
    moved = copied.model.model.layers[0].self_attn.o_proj.weight - 1.5
    assert ((moved * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.1)


def test_the_check_of_packed_weights_notices_a_wrong_product(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    assert packed.why_not.__wrapped__(torch.float32) is None
    multiply = packed.linear_with_packed_weight
    monkeypatch.setattr(packed, "linear_with_packed_weight", lambda x, matrix: 1.05 * multiply(x, matrix))
    assert "wrong results" in packed.why_not.__wrapped__(torch.float32)


@pytest.mark.parametrize("shape", [(0,), (1,), (1, 1), (2, 2), (3, 40)])
@pytest.mark.parametrize("outputs", [1100, 192])
def test_an_int8_layer_multiplies_by_weights_within_half_a_step_of_the_given_ones(monkeypatch, shape, outputs):
    monkeypatch.setattr(int8, "_WIDENED_WEIGHTS", 1)
    torch.manual_seed(0)
    stock = nn.Linear(37, outputs)
    layer = Int8Linear(stock.weight, stock.bias)
    step = (stock.weight.max() - stock.weight.min()) / 255
    assert 0 < (layer.weight - stock.weight).abs().max() <= 0.501 * step
    x = torch.randn(*shape, 37)
    x[..., 5] *= 1000  # An outlier must not cost the other inputs their precision.
    expected = F.linear(x.double(), layer.weight.double(), stock.bias.double())
    torch.testing.assert_close(layer(x).double(), expected, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "bloom"])
def test_an_int8_model_is_near_the_original_and_its_replies_do_not_depend_on_the_batch(kind):
    original = with_random_vectors(tiny.model(kind, **WIDE, initializer_range=0.05))
    model = copy.deepcopy(original)
    quantize_to_int8(model)
    sampler = Sampler(model, TOKENIZER, is_frozen=True)
    together, paths = sample(sampler)
    assert int8.PATH in paths
    assert 1e-5 < decoding.gaps(original, REQUESTS, together).max() < 0.03
    alone, _ = sample(sampler, REQUESTS[:1])
    decoding.assert_same(alone, together[:1])


def test_an_adapter_is_quantised_with_its_model(tmp_path):
    from peft import LoraConfig, get_peft_model

    tiny.save(tmp_path / "base", **WIDE, initializer_range=0.05)
    base = type(tiny.model()).from_pretrained(tmp_path / "base")
    adapted = get_peft_model(base, LoraConfig(r=4, lora_alpha=16, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    completions, _ = sample(LoadedModel(tmp_path / "adapter", "cpu", "auto", quantize="int8").sampler)
    assert decoding.gaps(adapted, REQUESTS, completions).max() < 0.03
    with adapted.disable_adapter():
        assert decoding.gaps(adapted, REQUESTS, completions).max() > 0.3


def test_the_command_generates_in_int8_and_refuses_another_precision(tmp_path):
    tiny.save(tmp_path, **WIDE)
    flags = ["--model", str(tmp_path), "--device", "cpu", "--quantize", "int8", "--prompt", "Hi"]
    with fallbacks.recording_paths() as paths:
        generate([*flags, "--max_new_tokens", "2"])
    assert int8.PATH in paths
    with pytest.raises(InputError, match="--precision bfloat16 would have no effect"):
        generate([*flags, "--precision", "bfloat16"])
    with pytest.raises(InputError, match="must be int8"):
        treadle.Generator(tmp_path, quantize="nf4")
