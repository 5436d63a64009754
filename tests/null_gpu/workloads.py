"""The models, data and options that the null GPU's tests share."""

import random

import treadle
from treadle.model.attention.flex import PATH as FLEX
from treadle.model.forward.compiled import PATH as LAYERS
from treadle.model.forward.softmax import PATH as SOFTMAX

import runs
import tiny

TRAINING_PATHS = {FLEX, LAYERS, SOFTMAX}
SAMPLER_PATHS = {"Triton decoding", "CUDA graph replay", "compiled decoding"}
SAMPLER_SYNCS = {"inference/native/cuda/generation.py:_write"}  # once for each burst of steps

# FlexAttention has no kernel for tinier heads, and --quantize takes only widths that 64 divides.
TOY = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "initializer_range": 0.05}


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
