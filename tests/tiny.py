"""Tiny random models and tokenizers, built offline."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from treadle.model.loading.tokenizer import byte_tokenizer
from treadle.model.probing.tiny_config import shrunk

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 259  # bytes, <|endoftext|>, <|im_start|>, <|im_end|>

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
_GEMMA = {**_LLAMA, "head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 8},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "gemma3_text": {**_GEMMA, "query_pre_attn_scalar": 8},
    "gpt2": {**_SIZES, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "mixtral": {**_LLAMA, "num_local_experts": 4, "sliding_window": 6},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "granite": {**_LLAMA, "logits_scaling": 4.0},
}
PLAIN = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi
    "hyperclovax": {**_LLAMA, "head_dim": 8, "logits_scaling": 2.0},  # a logit transform that our head does not know
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
_TOWER |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "image_size": 16, "patch_size": 4}
_TOWER |= {"num_key_value_heads": 2, "num_position_embeddings": 16, "position_embedding_size": 16}
_TOWER |= {"fullatt_block_indexes": [0], "deepstack_visual_indexes": [0], "window_size": 16}
_TOWER |= {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}


def of_family(kind, sizes=(), **overrides):
    """A stock model that has every kind of layer of the family's default config, and a tower if that has one."""
    config = shrunk(AutoConfig.for_model(kind))
    text = config.get_text_config()
    text.update({"vocab_size": VOCABULARY + 5, "eos_token_id": 258, "pad_token_id": 256, "initializer_range": 0.1})
    text.update({"max_position_embeddings": 512, **dict(sizes)})
    if kind == "granitemoehybrid":  # by default it has no attention
        text.layer_types = ["linear_attention", "full_attention"]
    if hasattr(text, "vocab_size_per_layer_input"):
        text.vocab_size_per_layer_input = text.vocab_size
    if "Qwen" in type(text).__name__ and config is not text:  # its three axes of position share a head's features
        text.rope_parameters |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    if vision := getattr(config, "vision_config", None):
        vision.update({name: size for name, size in _TOWER.items() if hasattr(vision, name)})
    config.update(overrides)
    torch.manual_seed(0)
    loader = AutoModelForCausalLM if config is text else AutoModelForImageTextToText
    return loader.from_config(config, attn_implementation="eager", dtype=torch.float32)


def model(kind="llama", seed=0, **overrides):
    """A stock model with eager attention, and weights large enough for a wrong mask to show."""
    settings = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 258, "pad_token_id": None}
    settings |= {"initializer_range": 0.15, **(FAST | PLAIN)[kind], **overrides}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), attn_implementation="eager")


def tokenizer(template=CHATML):
    """Bytes with ChatML's special tokens. As in SmolLM2, the end of a turn is the EOS and the pad token."""
    result = byte_tokenizer()
    result.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    result.eos_token = result.pad_token = "<|im_end|>"
    result.chat_template = template
    return result


def save(folder, kind="llama", **overrides):
    model(kind, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
