"""Tokenizers: a model's own, another one, or plain bytes."""

from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

BYTES = "bytes"


def byte_tokenizer() -> Any:
    """Token i is byte i of the UTF-8 text, and 256 ends a document. It saves and loads as any tokenizer does."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab=vocabulary, merges=[], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
