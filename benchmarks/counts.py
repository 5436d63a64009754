"""Kernels, bytes moved and host syncs of the real code at real sizes, counted with no GPU, and an H100's roofline.

python benchmarks/counts.py

No time here is a measurement on a GPU. tests/model/test_counts.py holds these cases to their budgets.
"""

import time
from unittest import mock

import torch
import transformers
from inductor_kernels import fused_kernels

from treadle.inference.native.cuda import generation, plan
from treadle.inference.native.cuda.weights import SamplingCopy
from treadle.inference.native.scheduler import Scheduler
from treadle.inference.native.sequences import Decoding, TokenWriter
from treadle.inference.sampler import Sampling
from treadle.model import backbone
from treadle.model.counting import passes
from treadle.model.counting.operations import Counter, Kernel
from treadle.model.counting.passes import Setup, Shape, count_pass
from treadle.model.forward import half
from treadle.model.loading.lora import add_lora
from treadle.model.options import LoraOptions
from treadle.model.shape import shape_of
from treadle.report.hardware import listed_flops
from treadle.run.sizing.hardware import Hardware

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {
    "Llama 3.2 1B": ("llama", (128256, 2048, 8192, 16, 32), {"num_key_value_heads": 8, "tie_word_embeddings": True}),
    "Llama 3.1 8B": ("llama", (128256, 4096, 14336, 32, 32), {"num_key_value_heads": 8}),
    "Qwen3 30B-A3B": (
        "qwen3_moe",
        (151936, 2048, 6144, 48, 32),
        {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768},
    ),
    "Qwen2.5 1.5B": ("qwen2", (151936, 1536, 8960, 28, 12), {"num_key_value_heads": 2, "tie_word_embeddings": True}),
}
TRAINING = {"1B SFT": ("Llama 3.2 1B", 0), "8B LoRA": ("Llama 3.1 8B", 16), "30B experts": ("Qwen3 30B-A3B", 0)}
TOKENS, LENGTH, ROWS = 16384, 1024, 256


def weightless(name, dtype):
    kind, sizes, more = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)), **more)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def training(case):
    """The count of one micro-batch, its seconds by an H100's roofline, and the share of those in matmuls."""
    name, rank = TRAINING[case]
    model = weightless(name, torch.bfloat16 if rank else torch.float32)
    if rank:
        add_lora(model, LoraOptions(rank))
    half.skip_adapter_casts(model)
    half.group_experts(model, torch.bfloat16, model.device)
    setup, shape, layers = Setup(head_rows=4096), Shape(TOKENS, LENGTH), backbone.layers_of(model)
    count = count_pass(model, setup, shape)
    # Within the layers, the compiler's own fusions replace those that the count assumes. Autograd then adds each
    # weight's gradient to that of the micro-batches before.
    additions = [Kernel("other", 0, 3 * weight.nbytes) for weight in layers[1].parameters() if weight.requires_grad]
    count.kernels = [
        *(kernel for kernel in count.kernels if kernel.kind != "other"),
        *(kernel for kernel in passes._count(model, setup, shape, depth=0).kernels if kernel.kind == "other"),
        *(fused_kernels(model, TOKENS) + additions) * len(layers),
    ]
    flops, bandwidth = listed_flops("H100"), Hardware.named("h100").bandwidth
    times = [(kernel.kind, max(kernel.flops / flops, kernel.bytes / bandwidth)) for kernel in count.kernels]
    seconds = sum(each for _, each in times)
    return count, seconds, sum(each for kind, each in times if kind == "matmul") / seconds


class Generation(generation.CudaGeneration):
    """The real bursts of decoding, with a stand-in for each Triton kernel that counts what the plan has it read."""

    def __init__(self, model, counter):
        self._model, self._counter, self._device = model, counter, torch.device("meta" if model else "cpu")
        self._tiling, self._capacity, self._capped = plan.Tiling(64 // 6, 132), 0, False

    def _step(self, planned):
        pages = (planned.tiles[:, 4] - planned.tiles[:, 3]).sum() + (planned.inputs[1] + 1 - planned.tails[:, 1]).sum()
        fixed = planned.to(self._device)

        def attend(call):
            cache = call.key.new_empty(int(pages), call.key.shape[1], 2 * call.key.shape[3])
            output = call.query.new_empty(1, ROWS, call.query.shape[1], call.value.shape[3])
            self._counter.kernel("attention", 0, (call.query, call.key, call.value, cache, output))
            return output

        return fixed, lambda: backbone.hidden_states(self._model, *fixed.inputs, attend) if self._model else None

    def _logits(self, hidden):
        return super()._logits(hidden) if self._model else torch.empty(ROWS, 0)

    def burst(self, scheduler):
        def draw(logits, *others):
            if self._counter:
                self._counter.kernel("other", 0, (logits, logits))  # it reads them twice

        scheduler.grow(generation._BURST)
        with mock.patch.object(generation, "draw", draw), mock.patch.object(generation, "require_finite"):
            self._burst(scheduler.running, TokenWriter(Sampling(1000, stop_tokens=(-1,))))


def rows_at(length, left):
    """Rows with prompts of their own, which have `length` tokens and may get `left` more."""
    decodings = [Decoding(row, [row + 1, *[0] * (length - 2)], row, left + 1) for row in range(ROWS)]
    scheduler = Scheduler(decodings, ROWS * (length + left), ROWS)
    for row, _ in scheduler.admit():
        row.decoding.tokens.append(0)
    return scheduler


def decoding(length):
    """The count of one token for all rows, and its bytes over the least that it needs: the weights and the cache."""
    model = weightless("Qwen2.5 1.5B", torch.bfloat16)
    copy, scheduler, shape = SamplingCopy(model, torch.bfloat16, 2**40), rows_at(length, 1), shape_of(model.config)
    copy.refresh()
    with torch.no_grad(), Counter(fusing=True) as counter:
        Generation(copy.model, counter).burst(scheduler)
    cache = ROWS * length * 2 * shape.layers * shape.kv_heads * shape.head_size
    return counter.count, counter.count.bytes / (2 * (model.num_parameters() + cache))


def host_seconds(length, bursts=8):
    """For each token: planning, scheduling and recording the draws. Launching a graph and two kernels is not in it."""
    scheduler, host = rows_at(length, bursts * generation._BURST), Generation(None, None)
    start = time.perf_counter()
    for _ in range(bursts):
        host.burst(scheduler)
    return (time.perf_counter() - start) / bursts / generation._BURST


def main():
    print(f"| A micro-batch of {TOKENS:,} tokens | Kernels | GB moved | Syncs | Matmuls' share | Tokens/s at most |")
    for case in TRAINING:
        count, seconds, share = training(case)
        figures = f"{len(count.kernels):,} | {count.bytes / 1e9:,.0f} | {count.syncs} | {share:.0%}"
        print(f"| {case} | {figures} | {TOKENS / seconds:,.0f} |", flush=True)
    print(f"\n| A token for {ROWS} rows of | Kernels | GB moved | Over the least | Syncs in a burst | Host ms |")
    for length in (256, 4096):
        count, ratio = decoding(length)
        figures = f"{len(count.kernels):,} | {count.bytes / 1e9:.1f} | {ratio:.2f} | {count.syncs}"
        print(f"| {length:,} tokens | {figures} | {1000 * host_seconds(length):.2f} |", flush=True)


if __name__ == "__main__":
    main()
