"""The fast forms of stacked experts give the outputs and gradients of the stock experts, and of peft's adapters."""

import copy

import peft
import pytest
import torch

from treadle.inference.sampling.runners.cuda.form import CudaForm
from treadle.inference.sampling.runners.weights import SamplingCopy
from treadle.model.experts import cpu
from treadle.model.experts.adapters import adapted_experts, unwrapped
from treadle.model.experts.grouped import group_experts, is_expert_stack

import tiny

# These stacks are gated; transposed, with biases and a gate of their own; and without a gate.
FAMILIES = ["qwen3_moe", "gpt_oss", "nemotron_h"]


def experts_of(kind, *, lora):
    """Return one layer's stack of experts, perhaps inside adapters of an odd rank."""
    stack = next(filter(is_expert_stack, tiny.of_family(kind).modules()))
    block = torch.nn.ModuleDict({"experts": stack})
    if lora:
        targets = [f"experts.{name}" for name, weight in stack.named_parameters() if weight.ndim == 3]
        config = peft.LoraConfig(r=3, lora_alpha=6, target_modules=[], target_parameters=targets)
        peft.inject_adapter_in_model(config, block)
    torch.manual_seed(0)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return block["experts"]


def two_micro_batches(experts, forward, dtype=torch.float32, sizes=(37, 5)):
    """Return the outputs and all gradients of two micro-batches. The first leaves the last expert without a token."""
    stack = next(filter(is_expert_stack, experts.modules()))
    generator = torch.Generator().manual_seed(1)
    results = []
    for tokens, used_experts in zip(sizes, [stack.num_experts - 1, stack.num_experts], strict=True):
        hidden = torch.randn(tokens, stack.config.hidden_size, generator=generator, requires_grad=True)
        weights, chosen = torch.rand(tokens, used_experts, generator=generator).topk(2)
        weights.requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = forward(experts, hidden, chosen, weights)
        output.backward(torch.randn(output.shape, generator=generator))
        results += [output.detach(), hidden.grad, weights.grad]
    return results + [weight.grad for weight in experts.parameters() if weight.requires_grad]


def stock(experts, *inputs):
    return experts(*inputs)


def stock_in_bfloat16(experts, hidden, chosen, weights):
    return experts(hidden.bfloat16(), chosen, weights.bfloat16()).float()


def grouped(experts, *inputs):
    """Run the experts as a GPU or a compiled model does."""
    group_experts(experts, torch.bfloat16, torch.device("cpu"))
    return experts(*inputs)


def sampled(experts, *inputs):
    """Run the experts as the CUDA sampler's copy does."""
    experts.device = torch.device("cpu")
    sampling_copy = SamplingCopy(experts, CudaForm(torch.bfloat16), room=2**30)
    sampling_copy.refresh()
    return grouped(sampling_copy.model, *inputs)


def relative_errors(found, expected):
    return torch.tensor([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)])


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_outputs_and_accumulated_gradients_are_the_stock_ones(kind, lora):
    experts = experts_of(kind, lora=lora)
    assert cpu.can_fuse(experts)
    expected = two_micro_batches(copy.deepcopy(experts), stock)
    assert relative_errors(two_micro_batches(experts, cpu.forward), expected).max() < 1e-5


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_in_bfloat16_the_error_is_within_that_of_the_stock_experts_in_bfloat16(kind, lora):
    experts = experts_of(kind, lora=lora).bfloat16().float()  # Both sides then multiply by the same 16-bit weights.
    exact = two_micro_batches(copy.deepcopy(experts), stock)
    rounded = two_micro_batches(copy.deepcopy(experts).bfloat16(), stock_in_bfloat16)
    found = two_micro_batches(experts, cpu.forward, torch.bfloat16)
    assert {tensor.dtype for tensor in found} == {torch.float32}
    assert 1e-4 < relative_errors(found, exact).max() <= relative_errors(rounded, exact).max()


def test_adapters_that_are_turned_off_have_no_effect():
    experts = experts_of("qwen3_moe", lora=True)
    for wrapper in (experts, experts.base_layer):
        wrapper.enable_adapters(False)
    expected = two_micro_batches(experts_of("qwen3_moe", lora=False), stock)
    found = two_micro_batches(experts, cpu.forward)
    assert relative_errors(found, expected[: len(found)]).max() < 1e-5


@pytest.mark.parametrize("kind", FAMILIES)
def test_grouped_adapters_give_the_stock_outputs_and_gradients(kind):
    experts = experts_of(kind, lora=True)
    exact = two_micro_batches(copy.deepcopy(experts), stock)
    found = two_micro_batches(copy.deepcopy(experts), lambda own, *inputs: adapted_experts(*unwrapped(own), *inputs))
    assert relative_errors(found, exact).max() < 1e-5

    sizes = (300, 200)  # With few tokens, chance decides which of two rounding errors is larger.
    exact = two_micro_batches(copy.deepcopy(experts), stock, sizes=sizes)
    rounded = two_micro_batches(copy.deepcopy(experts).bfloat16(), stock_in_bfloat16, sizes=sizes)
    errors = relative_errors(two_micro_batches(experts, grouped, torch.bfloat16, sizes), exact)
    assert errors.min() > 1e-4
    assert (errors <= relative_errors(rounded, exact)).all(), errors / relative_errors(rounded, exact)


@pytest.mark.parametrize("forward", [cpu.forward, grouped, sampled], ids=["cpu", "grouped", "sampled"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_young_adapter_changes_the_output_in_bfloat16_as_it_does_in_float32(kind, forward):
    young = experts_of(kind, lora=True)
    stack, adapters = unwrapped(young)
    for weight in stack.parameters():
        weight.data = (weight.data / 10).bfloat16().float()  # A checkpoint has 16-bit weights of about this size.
    for adapter in adapters:
        adapter.lora_B["default"].weight.data *= 1e-5 / adapter.get_delta_weight("default").std().item()
    new = copy.deepcopy(young)
    for adapter in unwrapped(new)[1]:
        adapter.lora_B["default"].weight.data.zero_()
    hidden = torch.randn(256, stack.config.hidden_size)
    weights, chosen = torch.rand(256, stack.num_experts).topk(2)

    def change(forward):
        return (forward(young, hidden, chosen, weights) - forward(new, hidden, chosen, weights)).flatten()

    expected = change(stock)
    with torch.autocast("cpu", torch.bfloat16):
        found = change(forward)
    # Rounding the activations adds noise, so this compares the part of the change that lies along the true one.
    assert (found @ expected / expected.square().sum()).item() == pytest.approx(1, abs=0.1)
