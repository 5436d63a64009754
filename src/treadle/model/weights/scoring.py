"""The tokenizer that goes with an exported reward model, so that transformers scores a chat as treadle does.

treadle reads the score at the token that ends the reply. transformers reads it at the last token that is not padding.
"""

import copy
import json

from transformers import PreTrainedTokenizerBase

from treadle.data.formats.chat import chat_tokens
from treadle.errors import InputError

_CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


def scoring_tokenizer(tokenizer: PreTrainedTokenizerBase, *, is_classifier: bool) -> PreTrainedTokenizerBase:
    """Return a copy whose chat template stops at the token that ends a reply, and which pads with another token.

    A classifier keeps its template whole, since it was trained on all that the template writes.
    """
    tokenizer = copy.deepcopy(tokenizer)
    try:
        end_token = chat_tokens(tokenizer, _CHAT)[-1]
    except InputError:
        end_token = tokenizer.eos_token_id
    else:
        if not is_classifier:
            _cut_template_after(tokenizer, tokenizer.decode([end_token]))
    if tokenizer.pad_token_id in (None, end_token):
        pad_token = _spare_token(tokenizer, taken={end_token, tokenizer.eos_token_id})
        tokenizer.add_special_tokens({"pad_token": pad_token})
    return tokenizer


def _cut_template_after(tokenizer: PreTrainedTokenizerBase, end_of_turn: str) -> None:
    """Make the chat template drop what it writes after the last turn's end token.

    Many templates write a newline there, where the model was never trained to give a score.
    """
    if not isinstance(tokenizer.chat_template, str):
        return
    text = tokenizer.apply_chat_template(_CHAT, tokenize=False)
    _, found, suffix = text.rpartition(end_of_turn)
    if not (found and suffix):
        return
    template = tokenizer.chat_template.removesuffix("\n")
    quoted_suffix = json.dumps(suffix, ensure_ascii=False)
    tokenizer.chat_template = (
        f"{{% set whole_chat %}}\n{template}{{% endset %}}"
        f"{{{{ whole_chat if add_generation_prompt else whole_chat.removesuffix({quoted_suffix}) }}}}"
    )


def _spare_token(tokenizer: PreTrainedTokenizerBase, *, taken: set[int]) -> str:
    """Return a token to pad with. It may occur inside a chat, but must never end one."""
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.special and token_id not in taken:
            return token.content
    # Text that spells a special token is split differently, so take the token that text is least likely to spell.
    ordinary = [token for token, token_id in tokenizer.get_vocab().items() if token_id not in taken]
    return max(ordinary, key=lambda token: (len(token), token.isascii(), token))
