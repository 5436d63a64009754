"""Loading and saving tokenizers, giving one another's chat template, and the byte tokenizer."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub.errors import HfHubHTTPError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from treadle.errors import InputError, require
from treadle.model.loading.hub import why_not_fetched
from treadle.model.weights.folder import save_tokenizer as save_tokenizer  # It has moved there.

BYTES = "bytes"
_CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


def load_tokenizer(name: str, revision: str | None) -> Any:
    if name == BYTES:
        return byte_tokenizer()
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(Path(name).expanduser()), revision=revision, trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        if isinstance(error.__cause__, HfHubHTTPError):
            raise InputError(f"The tokenizer {name} {why_not_fetched(error, revision)}") from None
        no_tokenizer(name)
    # With no tokenizer files, transformers makes an empty tokenizer of the config's kind.
    return tokenizer if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1 else no_tokenizer(name)


def no_tokenizer(name: str) -> NoReturn:
    raise InputError(
        f"{name} has no tokenizer that can be loaded. Pass --tokenizer with a hub id, a folder, or `bytes`."
    )


def names_a_tokenizer(template: str) -> bool:
    """Whether `--data.template` is a folder or a hub id, and not a Jinja file or text."""
    if "{{" in template or "{%" in template:
        return False
    path = Path(template).expanduser()
    hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", template) and path.suffix not in (".jinja", ".j2", ".txt")
    return bool(hub_id and not path.parent.exists()) or (len(template) < 4096 and path.is_dir())


def take_template(tokenizer: Any, name: str) -> None:
    """Give `tokenizer` the chat template of the tokenizer `name`, with its end token and the tokens that it writes."""
    try:
        other = load_tokenizer(name, None)
    except InputError as error:
        cause = str(error).partition(". Pass --tokenizer")[0].rstrip(".")
        raise InputError(f"--data.template is no Jinja file or text, and: {cause}.") from None
    require(other.chat_template, f"--data.template {name} is a tokenizer with no chat template.")
    written = str(other.chat_template)
    with suppress(Exception):  # some templates put their markers together from parts; one that fails is reported later
        written += other.apply_chat_template(_CHAT, tokenize=False)
    tokenizer.chat_template = other.chat_template
    ends = {"eos_token": other.eos_token}
    if "bos_token" in written:
        ends["bos_token"] = tokenizer.bos_token or other.bos_token
    markers = [token for token in other.added_tokens_decoder.values() if token.content in written]
    tokenizer.add_tokens([token for token in markers if token.content.strip() and token.content != other.bos_token])
    tokenizer.add_special_tokens({role: token for role, token in ends.items() if token})


def keeps_vocabulary(tokenizer: Any, own: Any) -> bool:
    """Whether every ordinary token of a model's `own` tokenizer has the same id in `tokenizer`."""
    vocabulary, added = tokenizer.get_vocab(), {*own.added_tokens_decoder, *tokenizer.added_tokens_decoder}
    return all(vocabulary.get(token) == number for token, number in own.get_vocab().items() if number not in added)


def byte_tokenizer() -> Any:
    """Token i is byte i of the UTF-8 text, and 256 ends a document. It saves and loads as any tokenizer does."""
    # The byte-level alphabet spells a printable byte as itself, and the others, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
