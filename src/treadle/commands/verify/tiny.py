"""Makes the runs that `treadle verify` checks when it is given no task: tiny random models on generated data."""

import random
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from treadle.commands.verify.shorten import QUIET
from treadle.data.options import DataOptions
from treadle.distributed.options import ParallelOptions
from treadle.engine.options import Device, OptimOptions, Precision
from treadle.engine.randomness import seeded
from treadle.model.loading.tokenizer import byte_tokenizer
from treadle.model.options import LoraOptions
from treadle.rollout.options import RolloutOptions
from treadle.run.language import train
from treadle.tasks.options import LanguageOptions
from treadle.tasks.registry import (
    DPO,
    GRPO,
    KTO,
    PPO,
    SFT,
    Classify,
    Distill,
    DistillOptions,
    GrpoOptions,
    Pretrain,
    RewardModel,
)

Options = TypeVar("Options", bound=LanguageOptions)
_Rows = list[dict[str, Any]]

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_VOCABULARY_SIZE = 259  # the 256 bytes, <|endoftext|>, <|im_start|> and <|im_end|>

_SHARED_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    # All families have the same heads, so that a GPU compiles one FlexAttention kernel. It takes no narrower ones.
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.15,  # the weights must be large enough for a wrong attention mask to show
    "vocab_size": _VOCABULARY_SIZE,
    "bos_token_id": None,
    "eos_token_id": _VOCABULARY_SIZE - 1,
    "pad_token_id": None,
}
_FAMILY_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 32,
    },
    "mixtral": {"num_local_experts": 4},
}
_WORDS = ["red", "green", "blue", "cat", "dog", "a"]
_ALPHABETS = {"a": string.ascii_lowercase, "A": string.ascii_uppercase}  # the letters that are right for each prompt
_LEARNING_STEPS = 60


@dataclass(frozen=True)
class TinySetup:
    """The folder in which the tiny runs keep their models and token cache, and the hardware that they run on."""

    folder: Path
    device: Device
    precision: Precision

    def model(self, family: str) -> Path:
        """Return the folder of the family's random model, which is saved on first use."""
        folder = self.folder / family
        if not folder.exists():
            _random_model(family).save_pretrained(folder)
            _chat_tokenizer().save_pretrained(folder)
        return folder

    def options(self, task: type[Options], family: str, rows: _Rows, **settings: Any) -> Options:
        """Return the options that train the family's model on these rows, with any further `settings`."""
        settings.setdefault("compile", False)
        settings.setdefault("optim", OptimOptions(lr=1e-3))
        return task(
            model=self.model(family),
            data=DataOptions(train=rows, shuffle=False, cache=str(self.folder / "cache")),
            parallel=ParallelOptions(dp=1),
            log=QUIET,
            device=self.device,
            precision=self.precision,
            **settings,
        )


def cases(setup: TinySetup) -> dict[str, LanguageOptions]:
    """Return at least one tiny run of every task, by the label that its checks get."""
    rng = random.Random(0)

    def words(*, at_most: int, at_least: int = 1) -> str:
        return " ".join(rng.choices(_WORDS, k=rng.randint(at_least, at_most)))

    texts = [{"text": words(at_most=60)} for _ in range(60)]
    # Each batch has short replies, and long ones of which even half is enough for a GPU's compiled kernels.
    chats: _Rows = []
    for _ in range(6):
        chats.append({"prompt": words(at_most=12), "completion": words(at_least=80, at_most=100)})
        chats.append({"prompt": words(at_most=12), "completion": words(at_most=10)})
    short_chats = chats[1::2]
    labelled_chats = [{**row, "label": index % 3 > 0} for index, row in enumerate(short_chats)]
    pairs = [
        {"prompt": words(at_most=12), "chosen": f"yes {words(at_most=15)}", "rejected": f"no {words(at_most=15)}"}
        for _ in range(12)
    ]
    prompts = [{"prompt": f"The same start, and then {words(at_most=12)}"} for _ in range(6)]

    lora = LoraOptions(rank=4)
    reward = "regex:[a-z]"
    rollout = RolloutOptions(max_new_tokens=12, temperature=0.8)
    distill = DistillOptions(teacher=str(setup.model("qwen3")))
    # `compile=None` is the device's default. Only Llama gets it, because it costs a GPU a minute for each family.
    return {
        "llama sft": setup.options(SFT, "llama", chats, compile=None),
        "qwen3 sft lora": setup.options(SFT, "qwen3", chats, lora=LoraOptions(rank=4, dropout=0.1)),
        "mixtral sft": setup.options(SFT, "mixtral", chats),
        "gemma3 pretrain": setup.options(Pretrain, "gemma3_text", texts, activation_checkpointing=True),
        "qwen2 dpo": setup.options(DPO, "qwen2", pairs),
        "llama kto": setup.options(KTO, "llama", labelled_chats),
        "qwen2 distill": setup.options(Distill, "qwen2", short_chats, distill=distill),
        "llama reward": setup.options(RewardModel, "llama", pairs),
        "qwen2 classify": setup.options(Classify, "qwen2", labelled_chats),
        "llama grpo": setup.options(
            GRPO, "llama", prompts, reward=reward, rollout=rollout, grpo=GrpoOptions(kl=0.1), compile=None
        ),
        "qwen3 ppo lora": setup.options(PPO, "qwen3", prompts, reward=reward, rollout=rollout, lora=lora),
    }


def teach(setup: TinySetup) -> Path:
    """Teach a random model by GRPO to answer `a` in small letters and `A` in capitals, and return the run's folder."""
    rows = [{"prompt": prompt} for prompt in _ALPHABETS]
    options = setup.options(
        GRPO,
        "llama",
        rows,
        out=setup.folder / "learning",
        seed=0,
        steps=_LEARNING_STEPS,
        batch_size=len(rows),
        reward=_same_case,
        optim=OptimOptions(lr=3e-3),
        rollout=RolloutOptions(group_size=32, max_new_tokens=2),
    )
    options.data.chat_prompts = False  # The model learns to answer the bare letter.
    return train(options).folder


def _same_case(prompts: list[str], completion_ids: list[list[int]], **columns: object) -> list[float]:
    """Reward each reply with the share of its tokens that are letters in the case of its prompt."""
    rewards = []
    for prompt, ids in zip(prompts, completion_ids, strict=True):
        right = [token for token in ids if chr(token) in _ALPHABETS[prompt]]
        rewards.append(len(right) / len(ids))
    return rewards


def _random_model(family: str) -> PreTrainedModel:
    config = AutoConfig.for_model(family, **_SHARED_CONFIG, **_FAMILY_CONFIGS[family])
    with seeded(0, torch.device("cpu")):
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def _chat_tokenizer() -> PreTrainedTokenizerBase:
    """Return a tokenizer of bytes with ChatML. As in SmolLM2, the end of a turn is also the EOS and the pad token."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.pad_token = "<|im_end|>"
    tokenizer.chat_template = _CHATML
    return tokenizer
