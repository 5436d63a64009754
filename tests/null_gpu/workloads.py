"""The models, data and options that the null GPU's tests share."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

import treadle
from treadle.data.sample import Example, Sample
from treadle.engine.engine import Engine
from treadle.model.attention.flex import PATH as FLEX
from treadle.model.compiled.layers import PATH as LAYERS
from treadle.model.forward.capabilities import ALL
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch
from treadle.model.head.softmax import PATH as SOFTMAX
from treadle.model.objective import TokenBatch
from treadle.tasks.sft import CrossEntropy

import runs
import tiny
import tiny_vision
from prepared import logprob_model

TRAINING_PATHS = {FLEX, LAYERS, SOFTMAX}
SAMPLER_PATHS = {"Triton decoding", "CUDA graph replay", "compiled decoding"}
SAMPLER_SYNCS = {"inference/sampling/runners/cuda/runner.py:_read_back"}  # once for each burst of steps
CAPTURE_SYNCS = {"inference/sampling/runners/cuda/graphs.py:_checked"}  # in each episode, where the weights have moved

# FlexAttention has no kernel for tinier heads, and --quantize takes only widths that 64 divides.
TOY = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "initializer_range": 0.05}

# Real widths. Two layers show what all would, except where memory is the point.
LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
QWEN_1_5B = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}

H100 = pytest.mark.card("h100")
RTX_3090 = pytest.mark.card("rtx-3090")
T4 = pytest.mark.card("t4")
CORE = pytest.mark.core


def graphs(layers, softmaxes=1, attentions=0):
    """Return these numbers of compiled graphs under the names of their functions."""
    return {"stock_forward": layers, "fusible_softmax": softmaxes, "attend": attentions}


def rows(kind, count=32):
    """Return rows for this task that are long enough for FlexAttention."""
    draw = random.Random(0)

    def text(least, most):
        return "".join(draw.choices("abcdefgh ", k=draw.randint(least, most)))

    made = []
    for number in range(count):
        row = {"prompt": "Shared " + text(150, 200)}
        if kind is treadle.Pretrain:
            row = {"text": text(300, 400)}
        elif kind in (treadle.DPO, treadle.RewardModel):
            row |= {"chosen": text(130, 250), "rejected": text(130, 250)}
        elif kind not in (treadle.GRPO, treadle.PPO):
            row["completion"] = text(130, 250)
        if kind is treadle.KTO:
            row["label"] = number % 2 == 0
        made.append(row)
    return made


def rows_with_images(folder, kind):
    """Write a file of rows for this task beside their images, and return its path."""
    replies = {treadle.SFT: {"completion": "A cat. " * 30}, treadle.DPO: {"chosen": "A cat.", "rejected": "A dog."}}
    return tiny.write_jsonl(folder / "rows.jsonl", [row | replies.get(kind, {}) for row in tiny_vision.rows(folder)])


def options(kind, folder, family="llama", sizes=None, *, model=None, data_rows=None, **settings):
    """Return the options of four steps of a toy model on CUDA. A dict stands for that group's options."""
    model = model or tiny.save(folder / "model", family, **TOY | (sizes or {}))
    if kind is treadle.Distill:
        settings["distill"] = {"teacher": model} | settings.get("distill", {})
    defaults = {
        "device": "cuda",
        "precision": "auto",
        "steps": 4,
        "parallel": {"dp": 1},
        "log": {"level": "warning", "tensorboard": False, "peak_tflops": 1},
    }
    return runs.options(kind, model, folder / "run", data_rows or rows(kind), **defaults | settings)


def empty_model(folder, sizes):
    """Save a bfloat16 model of these sizes whose weights are all zero. Its file is one hole, and takes no disk."""
    config = transformers.AutoConfig.for_model(**sizes, dtype="bfloat16", bos_token_id=None, eos_token_id=258)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    entries = {}
    end = 0
    for name, weight in model.named_parameters():
        entries[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 64)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return str(folder)


def model_on_cuda(sizes):
    """Return a float32 model of these sizes. In blind mode its weights are never written, and take no host memory."""
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**sizes))


def sft_pass(model, capabilities=ALL, precision="bfloat16"):
    """Return a function that takes samples' lengths, and runs such samples forward and backward through the engine."""
    models = {"policy": logprob_model(model, capabilities, flex=True, compiled=True)}
    batcher = MicroBatcher(models, 16384)
    engine = Engine(models, batcher.forward, split=batcher.split, device="cuda", precision=precision)
    draw = np.random.default_rng(0)

    def run(lengths):
        samples = [Sample(draw.integers(0, 250, length), np.arange(length) > length // 8) for length in lengths]
        examples = [Example(number, (sample,)) for number, sample in enumerate(samples)]
        engine.run(ObjectiveBatch(TokenBatch.of(examples), {"policy": CrossEntropy()}))
        engine.zero_grad()

    return run
