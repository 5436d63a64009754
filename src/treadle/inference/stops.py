"""What ends a sample: the model's own stop tokens, and the user's stop strings."""

from collections.abc import Sequence
from itertools import islice

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.data.formats.chat import chat_tokens
from treadle.errors import InputError
from treadle.inference.requests import Sampling
from treadle.inference.text import PARTIAL_CHARACTER, Decoder
from treadle.model.loading.source import as_token_list

_LONGEST_CHARACTER = 4  # bytes, in UTF-8


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Return the EOS tokens of the tokenizer and the generation config, and the chat template's end-of-turn token."""
    return stop_tokens_with(configured_stop_tokens(model), tokenizer)


def stop_tokens_with(configured: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Return the `stop_tokens` of a model whose generation config has these EOS tokens."""
    found = [*configured, tokenizer.eos_token_id, _end_of_turn(tokenizer, configured)]
    return tuple(sorted({token for token in found if token is not None}))


def exported_stop_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, chats: bool = True, document_end: int | None = None
) -> tuple[int, ...]:
    """Return the EOS tokens of an export: those of the generation config, and those that training ended a text with.

    They are the chat template's end-of-turn token if the model trained on `chats`, and else the tokenizer's EOS token,
    and also `document_end` if it trained on documents.
    """
    stops = configured_stop_tokens(model)
    usual_end = reply_end_token(model, tokenizer) if chats else tokenizer.eos_token_id
    for token in (usual_end, document_end):
        if token is not None and token not in stops:
            stops = [*stops, token]
    return tuple(stops)


def reply_end_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the chat template's end-of-turn token, or if there is none, the tokenizer's EOS token."""
    end_of_turn = _end_of_turn(tokenizer, configured_stop_tokens(model))
    return tokenizer.eos_token_id if end_of_turn is None else end_of_turn


def configured_stop_tokens(model: PreTrainedModel) -> list[int]:
    """Return the EOS tokens of the model's generation config."""
    generation_config = getattr(model, "generation_config", None)
    return as_token_list(getattr(generation_config, "eos_token_id", None))


def _end_of_turn(tokenizer: PreTrainedTokenizerBase, configured: Sequence[int]) -> int | None:
    """Return the token with which fine-tuning ends a reply, unless that is ordinary text such as a newline."""
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    try:
        last = chat_tokens(tokenizer, chat, configured)[-1]
    except InputError:  # A template that cannot write this chat is reported where a chat needs it.
        return None
    marker = tokenizer.added_tokens_decoder.get(last)
    if marker and marker.content.strip():
        return last
    return None


def is_finished(tokens: Sequence[int], sampling: Sampling, decode: Decoder) -> bool:
    """Return whether the last token is a stop token, or completes a stop string."""
    if tokens[-1] in sampling.stop_tokens:
        return True
    return bool(sampling.stop_strings) and ends_in_stop_string(tokens, sampling.stop_strings, decode)


def ends_in_stop_string(tokens: Sequence[int], strings: Sequence[str], decode: Decoder) -> bool:
    """Return whether the last token completes one of `strings`, given that no earlier token did."""
    tail = _tail(tokens, strings, decode)
    for start in range(min(len(tail), _LONGEST_CHARACTER)):
        text = decode(tail[start:], special=True)
        if any(string in text for string in strings):
            return True
        # If the tail begins with half a character, that may have spoilt a whole run of byte tokens.
        if PARTIAL_CHARACTER not in text:
            break
    return False


def may_hold_stop_string(old: Sequence[int], new: list[int], strings: Sequence[str], decode: Decoder) -> bool:
    """Return False only if none of the `new` tokens, which follow the `old` ones, completes one of `strings`."""
    text = decode(_tail(old, strings, decode) + new, special=True)
    return PARTIAL_CHARACTER in text or any(string in text for string in strings)


def _tail(tokens: Sequence[int], strings: Sequence[str], decode: Decoder) -> list[int]:
    """Return enough of the last tokens to hold the longest of `strings`."""
    longest = max(len(string.encode(errors="surrogatepass")) for string in strings)
    with_text = filter(decode.has_text, reversed(tokens))
    # A token is at least one byte. One more token comes first, because decoders drop a leading space.
    backwards = list(islice(with_text, longest + 1))
    return backwards[::-1]
