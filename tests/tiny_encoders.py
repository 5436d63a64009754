"""Tiny random encoders and their tokenizer, built offline."""

import string

import torch
from transformers import AutoConfig, AutoModel, BertTokenizer

_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue", "cat", "dog", *string.ascii_lowercase]
VOCABULARY = len(_WORDS)

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
_BERT = {**_SIZES, "intermediate_size": 48}
_TOKEN_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
_MODERN = {**_BERT, **_TOKEN_IDS, "local_attention": 6, "global_attn_every_n_layers": 2}
PACKED = {
    "bert": _BERT,
    "modernbert": _MODERN,
    "modernbert-mean": {**_MODERN, "classifier_pooling": "mean"},
    "roberta": {**_BERT, "pad_token_id": 1},
    "distilbert": {**_SIZES, "hidden_dim": 48},
    "albert": {**_BERT, "embedding_size": 16},
    "electra": {**_BERT, "embedding_size": 16},
}
STOCK = {"mpnet": {**_BERT, "pad_token_id": 1}, "deberta_v2": {**_BERT, "pooler_hidden_size": 32}}


def model(kind="bert", auto_class=AutoModel, **overrides):
    """A stock model in eval mode, with eager attention, and weights large enough for a wrong mask to show."""
    settings = {"vocab_size": VOCABULARY, "pad_token_id": 0, "initializer_range": 0.15, **(PACKED | STOCK)[kind]}
    family = kind.partition("-")[0].replace("_", "-")
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **settings | overrides)
    return auto_class.from_config(config, attn_implementation="eager").eval()


def tokenizer():
    return BertTokenizer(vocab={word: number for number, word in enumerate(_WORDS)})


def save(folder, kind="bert", auto_class=AutoModel, **overrides):
    model(kind, auto_class, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
