"""The delta rule on CUDA by flash-linear-attention's kernels, which scan many segments in one call."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle import fallbacks
from treadle.engine.hardware import full_precision, upload
from treadle.model.checking import HALF_RECURRENCE, Results, agrees, objection
from treadle.model.compiler import outside_checkpointing
from treadle.model.recurrent.interface import Scan
from treadle.model.recurrent.packed import Packing

PATH = "flash-linear-attention"

_HAS_WINNER = "a configuration has won"
_BLOCK = 64  # The kernels take this many tokens at once.
_PROBED_LENGTHS = (2 * _BLOCK + 9, 1, _BLOCK - 3)


@dataclass(frozen=True)
class DeltaRule:
    """A delta rule of one kind and size, for which the library builds kernels of its own."""

    key_heads: int
    key_width: int
    value_heads: int
    value_width: int
    decays_by_feature: bool  # as in Kimi's form; Gated DeltaNet has one decay for each head
    normalizes: bool  # whether the queries and the keys are scaled to unit length
    dtype: torch.dtype
    device: torch.device

    def scan(self, inputs: Sequence[Tensor], states: Tensor | None, packing: Packing) -> tuple[Tensor, Tensor]:
        """Scan segments that lie end to end. The inputs are the queries, keys, values, decays and betas."""
        query, key, value, decay, beta = (tensor[None] for tensor in inputs)
        output, last_states = _kernel(self.decays_by_feature)(
            query,
            key,
            value,
            g=decay,
            beta=beta,
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=self.normalizes,
            cu_seqlens=packing.device_bounds,
            cu_seqlens_cpu=packing.host_bounds,
            chunk_indices=upload(packing.blocks(_BLOCK), self.device),  # The library would wait for its own upload.
        )
        fallbacks.ran(PATH)
        return output[0], last_states


_verdicts: dict[tuple[DeltaRule, bool], str | None] = {}


def can_run(rule: DeltaRule, plain: Scan) -> bool:
    """Return whether the kernels give the results of `plain` at this rule's real sizes. If not, the run is told why."""
    key = (rule, torch.are_deterministic_algorithms_enabled())
    if key not in _verdicts:
        _verdicts[key] = _why_not(rule, plain)
    reason = _verdicts[key]
    if reason:
        fallbacks.fell_back(PATH, f"{reason}. The recurrent layers run in plain PyTorch, and slowly")
    return reason is None


def _why_not(rule: DeltaRule, plain: Scan) -> str | None:
    if rule.dtype == torch.float32:
        return "its kernels would round float32 to TF32"
    if find_spec("fla") is None:
        return 'it is not installed, which pip install "treadle[hybrid]" would mend'

    def trial() -> bool:
        _kernel(rule.decays_by_feature)  # Only kernels that have been imported can have their tuning stopped.
        if torch.are_deterministic_algorithms_enabled():
            _stop_tuning_by_the_clock()
        with (
            fallbacks.not_recording_paths(),
            torch.inference_mode(False),
            torch.enable_grad(),
            full_precision(),
            outside_checkpointing(),
        ):
            return _agrees(rule, plain)

    return objection(trial, differs="it gives other results than plain PyTorch", fails="it does not run here")


def _kernel(decays_by_feature: bool) -> Callable[..., Any]:
    if decays_by_feature:
        from fla.ops.kda import chunk_kda

        return chunk_kda
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule


def _agrees(rule: DeltaRule, plain: Scan) -> bool:
    """Compare outputs, last states and every gradient, on segments of several lengths that start from given states."""
    generator = torch.Generator().manual_seed(0)
    tokens = sum(_PROBED_LENGTHS)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(rule.device)

    decay_width = (rule.key_width,) if rule.decays_by_feature else ()
    query = F.normalize(noise(tokens, rule.key_heads, rule.key_width), dim=-1).to(rule.dtype)
    key = F.normalize(noise(tokens, rule.key_heads, rule.key_width), dim=-1).to(rule.dtype)
    value = noise(tokens, rule.value_heads, rule.value_width).to(rule.dtype)
    decay = -0.05 * noise(tokens, rule.value_heads, *decay_width).abs()
    beta = noise(tokens, rule.value_heads).sigmoid().to(rule.dtype)
    states = noise(len(_PROBED_LENGTHS), rule.value_heads, rule.key_width, rule.value_width).requires_grad_()
    inputs = [tensor.requires_grad_() for tensor in (query, key, value, decay, beta)]
    upstream = (noise(*value.shape).to(rule.dtype), noise(*states.shape))

    def results(outputs: tuple[Tensor, Tensor]) -> Results:
        gradients = torch.autograd.grad(outputs, [*inputs, states], upstream)
        return Results([tensor.flatten() for tensor in outputs], gradients)

    packing = Packing(_PROBED_LENGTHS, rule.device)
    with torch.autocast(rule.device.type, enabled=False):
        expected = results(_segment_by_segment(plain, inputs, states, packing))
    found = results(rule.scan(inputs, states, packing))
    return agrees(expected, found, HALF_RECURRENCE)


def _segment_by_segment(
    scan: Scan, inputs: Sequence[Tensor], states: Tensor, packing: Packing
) -> tuple[Tensor, Tensor]:
    """Do the work of a packed scan by one call of a plain scan for each segment."""
    outputs = []
    last_states = []
    for number, (start, stop) in enumerate(pairwise(packing.bounds.tolist())):
        output, last_state = scan([tensor[None, start:stop] for tensor in inputs], states[number, None])
        outputs.append(output[0])
        last_states.append(last_state)
    return torch.cat(outputs), torch.cat(last_states)


def _stop_tuning_by_the_clock() -> None:
    """Make each of the library's kernels take the first of its configurations that fits the GPU.

    They round differently, and a resumed run must take the same ones as the run before it.
    """
    from triton.runtime import Autotuner, Heuristics

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("fla.")]
    for module in modules:
        for kernel in list(vars(module).values()):
            while isinstance(kernel, Heuristics):
                kernel = kernel.fn
            if isinstance(kernel, Autotuner):
                kernel.do_bench = partial(_first_that_fits, kernel)
                kernel.cache_results = False
                kernel.cache.clear()


def _first_that_fits(tuner: Any, run_kernel: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Stand in for a Triton autotuner's clock. The first configuration that runs wins, and no later one is built."""
    arguments = tuner.nargs  # This dict is new for each call of the kernel, so it can remember that one has won.
    if arguments.get(_HAS_WINNER):
        return [float("inf")] * len(quantiles)
    run_kernel()  # The autotuner passes over a configuration that raises for lack of shared memory.
    arguments[_HAS_WINNER] = True
    return [0.0] * len(quantiles)
