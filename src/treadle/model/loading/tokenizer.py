"""Loads a tokenizer, gives it another's chat template, and makes the byte tokenizer."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from huggingface_hub.errors import HfHubHTTPError
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from treadle.errors import InputError, require
from treadle.model.loading.hub import why_not_fetched

BYTES = "bytes"  # the value of --tokenizer that names the byte tokenizer

_CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
_TEMPLATE_SUFFIXES = (".jinja", ".j2", ".txt")
_LONGEST_PATH = 4096  # The operating system raises an error for a longer one.


def load_tokenizer(name: str, revision: str | None) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a folder or a hub repository, or make the byte tokenizer."""
    if name == BYTES:
        return byte_tokenizer()
    path = str(Path(name).expanduser())
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, revision=revision, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        if isinstance(error.__cause__, HfHubHTTPError):
            raise InputError(f"The tokenizer {name} {why_not_fetched(error, revision)}") from None
        refuse_missing_tokenizer(name)
    # If there are no tokenizer files, transformers makes an empty tokenizer of the kind that the model's config names.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        refuse_missing_tokenizer(name)
    return tokenizer


def refuse_missing_tokenizer(name: str) -> NoReturn:
    raise InputError(
        f"{name} has no tokenizer that can be loaded. Put its files into that folder. A task such as `treadle sft` "
        "also takes --tokenizer, with a hub id, a folder, or `bytes`."
    )


def names_a_tokenizer(template: str) -> bool:
    """Return whether `--data.template` is a folder or a hub id, and not a Jinja file or Jinja text."""
    if "{{" in template or "{%" in template:
        return False
    path = Path(template).expanduser()
    looks_like_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", template) and path.suffix not in _TEMPLATE_SUFFIXES
    if looks_like_hub_id and not path.parent.exists():
        return True
    return len(template) < _LONGEST_PATH and path.is_dir()


def take_template(tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    """Give `tokenizer` the chat template of the tokenizer `name`, with its end token and the tokens that it writes."""
    try:
        other = load_tokenizer(name, revision=None)
    except InputError as error:
        cause, _, _ = str(error).partition(". Put its files")
        raise InputError(f"--data.template is no Jinja file or text, and: {cause.rstrip('.')}.") from None
    require(other.chat_template, f"--data.template {name} is a tokenizer with no chat template.")
    tokenizer.chat_template = other.chat_template

    # Some templates put their special tokens together from parts, so look in a rendered chat as well as in the source.
    template_text = str(other.chat_template)
    with suppress(Exception):  # A template that fails is reported when the data is rendered.
        template_text += other.apply_chat_template(_CHAT, tokenize=False)
    roles = {"eos_token": other.eos_token}
    if "bos_token" in template_text:
        roles["bos_token"] = tokenizer.bos_token or other.bos_token
    written = [token for token in other.added_tokens_decoder.values() if token.content in template_text]
    tokenizer.add_tokens([token for token in written if token.content.strip() and token.content != other.bos_token])
    tokenizer.add_special_tokens({role: token for role, token in roles.items() if token})


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str]) -> list[int]:
    """Make each of these texts one token, and return the ids that the tokenizer did not have before.

    The tokens are not marked as special, since decoding would then hide them from users and from reward functions.
    """
    known_ids = set(tokenizer.get_vocab().values())
    added = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in added])
    return sorted(set(tokenizer.get_vocab().values()) - known_ids)


def keeps_vocabulary(tokenizer: PreTrainedTokenizerBase, own: PreTrainedTokenizerBase) -> bool:
    """Return whether every ordinary token of a model's `own` tokenizer has the same id in `tokenizer`."""
    vocabulary = tokenizer.get_vocab()
    added_ids = {*own.added_tokens_decoder, *tokenizer.added_tokens_decoder}
    ordinary = {token: token_id for token, token_id in own.get_vocab().items() if token_id not in added_ids}
    return ordinary.items() <= vocabulary.items()


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """Return a tokenizer whose token i is the byte i of UTF-8 text, and whose token 256 ends a document.

    It is saved and loaded like any other tokenizer.
    """
    # The byte-level alphabet spells a printable byte as itself, and the other bytes, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {}
    for byte in range(256):
        letter = chr(byte) if chr(byte) in alphabet else next(substitutes)
        vocabulary[letter] = byte
    tokenizer = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
