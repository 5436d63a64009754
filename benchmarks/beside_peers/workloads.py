"""The rows of the benchmark. Each is a model, some data and the sizes of a step, which every side gets alike."""

from dataclasses import dataclass
from pathlib import Path

LR = 1e-6
GROUP_SIZE = 8
LORA_RANK = 16
ONE_TILE = {"do_image_splitting": False}


@dataclass(frozen=True, kw_only=True)
class Workload:
    about: str  # The table describes the row with this.
    task: str  # This is a task of treadle's, or eval, choices, sample, generate, serve, command or call.
    data: str  # This is a key of `inputs.READERS`.
    batch_size: int  # A step takes this many rows of data.
    model: str = "135m"  # This is a key of `models.HUB_MODELS` or `models.RANDOM_CONFIGS`, or "taught".
    timed_steps: int = 2  # These follow one step of warm-up.
    micro_batches: tuple[int, ...] = (1,)  # A peer is tried with this many rows or samples in a forward pass.
    new_tokens: int = 0
    window: int = 0  # Pretraining cuts its text into windows of this many tokens.
    lora: bool = False
    quantize: str | None = None
    target: float | None = None  # treadle should be this many times as fast as the best peer.
    held_out: bool = False  # Nobody tunes treadle on this row. Whoever does must clear this mark.

    @property
    def batch_count(self):
        return 1 + self.timed_steps

    @property
    def samples_in_step(self):
        if self.task in ("grpo", "sample"):
            return self.batch_size * GROUP_SIZE
        return self.batch_size

    @property
    def trains(self):
        return self.task not in ("eval", "choices", "sample", "generate", "serve")

    @property
    def has_images(self):
        return self.model == "vision"

    @property
    def is_timed_by_token(self):
        """Whether times are compared for each generated token, since the sides' replies end at different places."""
        return self.task in ("generate", "serve")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A workload with all that a side needs to run it."""

    workload: Workload
    rows: list[dict]  # These are the rows of all batches, in order.
    model: str
    teacher: str | None
    tokenizer_file: str
    parameter_count: int
    threads: int  # torch uses this many, and llama.cpp is given as many.
    files: Path  # What is made from a model, such as a GGUF file, is kept in this folder.
    llama_cpp: tuple[Path, ...]  # These folders hold llama.cpp's programs and its converter.

    def batch(self, step):
        """Return the rows of a step. After the last batch, the batches repeat."""
        size = self.workload.batch_size
        start = step % self.workload.batch_count * size
        return self.rows[start : start + size]


_SFT = {"task": "sft", "data": "answers", "batch_size": 8, "timed_steps": 4, "micro_batches": (1, 2, 4, 8)}
_PAIRS = {"data": "pairs", "batch_size": 2, "micro_batches": (1, 2)}
_GRPO = {"task": "grpo", "batch_size": 2, "micro_batches": (1, 4, 8, 16)}
_ONE_REPLY = {"task": "generate", "data": "stories", "batch_size": 1, "timed_steps": 3, "new_tokens": 128}
_SAMPLE = {"task": "sample", "batch_size": 2, "timed_steps": 3, "new_tokens": 32, "micro_batches": (16,)}
_WHOLE = {"data": "answers", "batch_size": 8, "timed_steps": 1, "micro_batches": (1, 2, 4, 8)}

WORKLOADS = {
    "pretrain": Workload(
        about="Shakespeare, 4 windows of 512 tokens",
        task="pretrain",
        data="plays",
        batch_size=4,
        window=512,
        micro_batches=(1, 2, 4),
    ),
    "pretrain-wide": Workload(
        about="Web text, 2 windows of 1,024 tokens, a random Qwen3 of 200M",
        task="pretrain",
        data="web",
        model="qwen3",
        batch_size=2,
        window=1024,
        micro_batches=(1, 2),
        held_out=True,
    ),
    "sft": Workload(about="GSM8K, batch 8", **_SFT, target=2),
    "sft-short": Workload(
        about="BANKING77, batch 32",
        task="sft",
        data="intents",
        batch_size=32,
        micro_batches=(1, 4, 16, 32),
        target=2,
        held_out=True,
    ),
    "sft-long": Workload(
        about="One sample of 24 GSM8K answers", task="sft", data="long answers", batch_size=1, target=2
    ),
    "sft-hybrid": Workload(about="`sft` of a random Qwen3.5 of 150M", **_SFT, model="qwen3.5", target=2),
    "sft-experts": Workload(about="`sft` of a random Qwen3-MoE, 4 of 32 experts", **_SFT, model="experts", target=3),
    "lora": Workload(about="`sft` with LoRA of rank 16", **_SFT, lora=True, target=2),
    "lora-360m": Workload(
        about="SmolLM2-360M with LoRA, 2 ShareGPT chats",
        task="sft",
        data="chats",
        model="360m",
        batch_size=2,
        micro_batches=(1, 2),
        lora=True,
        target=2,
        held_out=True,
    ),
    "qlora": Workload(
        about="A random Llama of 0.9B in `nf4`, one GSM8K row",
        task="sft",
        data="answers",
        model="llama-0.9b",
        batch_size=1,
        lora=True,
        quantize="nf4",
    ),
    "dpo": Workload(about="2 uncut ShareGPT pairs", task="dpo", **_PAIRS, target=2),
    "kto": Workload(
        about="The 4 replies of those pairs", task="kto", data="labels", batch_size=4, micro_batches=(2, 4), target=2
    ),
    "reward": Workload(about="The pairs of `dpo`", task="reward", **_PAIRS, target=2),
    "classify": Workload(
        about="MiniLM-L6 on BANKING77, batch 32",
        task="classify",
        data="labelled intents",
        model="minilm",
        batch_size=32,
        timed_steps=99,
        target=2,
    ),
    "classify-long": Workload(
        about="DistilBERT on GSM8K's questions and answers, batch 16",
        task="classify",
        data="labelled answers",
        model="distilbert",
        batch_size=16,
        timed_steps=11,
        held_out=True,
    ),
    "grpo": Workload(
        about="A two-shot prefix, 2 × 8 samples of 32 tokens", **_GRPO, data="two shots", new_tokens=32, target=10
    ),
    "grpo-long": Workload(
        about="No examples, 2 × 8 samples of up to 192 tokens", **_GRPO, data="questions", new_tokens=192, target=3
    ),
    "grpo-hybrid": Workload(
        about="`grpo` of the random Qwen3.5", **_GRPO, data="two shots", model="qwen3.5", new_tokens=32, target=2
    ),
    "ppo": Workload(
        about="4 GSM8K questions, 32 new tokens", task="ppo", data="questions", batch_size=4, new_tokens=32
    ),
    "distill": Workload(
        about="On policy from SmolLM2-360M, 8 samples of up to 64 tokens",
        task="distill",
        data="questions",
        batch_size=8,
        micro_batches=(1, 4, 8),
        new_tokens=64,
        target=2,
    ),
    "tools": Workload(
        about="A prompt of 1,510 tokens, 8 rollouts of four calls and an answer",
        task="grpo",
        data="tools",
        model="taught",
        batch_size=1,
        micro_batches=(1, 4),
        new_tokens=320,
    ),
    "image-dpo": Workload(
        about="SmolVLM-256M, 2 pairs, one tile a picture",
        task="dpo",
        data="picture pairs",
        model="vision",
        batch_size=2,
        micro_batches=(1, 2),
        target=2,
    ),
    "image-grpo": Workload(
        about="SmolVLM-256M, 8 samples of 16 tokens",
        task="grpo",
        data="pictures",
        model="vision",
        batch_size=1,
        micro_batches=(1, 8),
        new_tokens=16,
        target=2,
    ),
    "eval": Workload(
        about="The loss of 32 GSM8K rows, loading included",
        task="eval",
        data="answers",
        batch_size=32,
        timed_steps=1,
        micro_batches=(1, 4, 16),
    ),
    "choices": Workload(
        about="40 questions with four choices in lm-eval, loading included",
        task="choices",
        data="choices",
        model="135m-base",
        batch_size=40,
        timed_steps=1,
        micro_batches=(1, 16),
    ),
    "sample": Workload(
        about="The sampler alone: 2 × 8 samples of 32 tokens after two shots", **_SAMPLE, data="two shots"
    ),
    "sample-short": Workload(about="The same without the two shots", **_SAMPLE, data="questions"),
    "generate": Workload(about="One reply of 128 tokens, in 8 bits", **_ONE_REPLY, quantize="int8", target=1),
    "generate-360m": Workload(
        about="The same with SmolLM2-360M", **_ONE_REPLY, model="360m", quantize="int8", target=1, held_out=True
    ),
    "generate-file": Workload(
        about="A file of 32 GSM8K questions, up to 64 tokens each",
        task="generate",
        data="questions",
        batch_size=32,
        timed_steps=1,
        micro_batches=(32, 8),
        new_tokens=64,
    ),
    "serve": Workload(
        about="8 requests at once, up to 64 tokens each",
        task="serve",
        data="questions",
        batch_size=8,
        micro_batches=(8,),
        new_tokens=64,
    ),
    "command": Workload(about="Two steps of `sft` as a command, from its start to its exit", task="command", **_WHOLE),
    "call": Workload(about="The same as a Python call, in a new process", task="call", **_WHOLE),
}
