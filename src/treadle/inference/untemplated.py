"""The warning for a chat model that is prompted with plain text."""

import re

from transformers import PreTrainedTokenizerBase

from treadle import notices
from treadle.data.formats.chat import prompt_tokens
from treadle.errors import InputError

_MARK = "Xq7ASKEDz"  # This stands for a user's message, and occurs in no template.


def lacks_template(tokenizer: PreTrainedTokenizerBase, prompt: object) -> bool:
    """Return whether the model has a chat template, and the prompt is a string that was not written with it."""
    if not (isinstance(prompt, str) and tokenizer.chat_template):
        return False
    try:
        written = tokenizer.decode(prompt_tokens(tokenizer, [{"role": "user", "content": _MARK}]))
    except InputError:  # A template that cannot write this chat is reported where a chat needs it.
        return False
    # Every prompt in the template has the tag, or else the word, that follows a user's message.
    _, _, after_message = written.rpartition(_MARK)
    closing = re.search(r"\S+?[>\]]|\S+", after_message)
    return closing is not None and closing[0] not in prompt


def warn_if_untemplated(tokenizer: PreTrainedTokenizerBase, prompt: object, remedy: str) -> None:
    """Warn if a chat model gets plain text. `remedy` ends the sentence that begins with "For a reply,"."""
    if lacks_template(tokenizer, prompt):
        notices.warn(
            "no_chat_template",
            "The model has a chat template, but is prompted with plain text, which it continues and may never end. "
            f"For a reply, {remedy}.",
        )
