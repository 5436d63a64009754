"""What ends a sample: the model's own stop tokens, and the user's stop strings."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from treadle.rollout.text import Decoder

_REPLY = "treadle0reply"


def stop_tokens(model: Any, tokenizer: Any) -> tuple[int, ...]:
    """The EOS of the tokenizer and of the generation config, and the chat template's end-of-turn token."""
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    found = [*configured] if isinstance(configured, list | tuple) else [configured]
    return tuple(sorted({*found, tokenizer.eos_token_id, _end_of_turn(tokenizer)} - {None}))


def _end_of_turn(tokenizer: Any) -> int | None:
    if not tokenizer.chat_template:
        return None
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
    try:
        _, found, after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_REPLY)
    except TemplateError:
        return None
    # Only a marker counts: a template that ends a turn with a newline must not stop replies at their first line.
    markers = {token for token, added in tokenizer.added_tokens_decoder.items() if added.content.strip()}
    following = tokenizer.encode(after, add_special_tokens=False) if found else []
    return next((token for token in following if token in markers), None)


def ends_in_stop_string(tokens: Sequence[int], strings: Sequence[str], decode: Decoder) -> bool:
    """Whether the last token completes one of `strings`, given that no earlier token did."""
    # A token is at least one byte. One more token comes first, because decoders drop a leading space.
    reach = max(len(string.encode()) for string in strings) + 1
    tail = decode.known(tokens)[-reach:]
    for start in range(len(tail)):
        text = decode(tail[start:], special=True)
        if any(string in text for string in strings):
            return True
        if "\ufffd" not in text:  # Otherwise half a character may have spoilt a whole run of byte tokens.
            break
    return False
