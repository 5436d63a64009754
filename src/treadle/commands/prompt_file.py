"""Reads the prompts of `treadle generate --data FILE`."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from treadle.data.corpus import open_corpus
from treadle.data.options import DataOptions
from treadle.data.readers.rows import plain_name
from treadle.data.readers.text_lines import lines_as_rows
from treadle.data.sample import Example
from treadle.errors import renaming_flags, require

# In `treadle generate`, these flags have shorter names.
_SHORTER_FLAGS = {
    "--data.train": "--data",
    "--data.prompt_field": "--prompt_field",
    "--data.system": "--system",
    "--data.template_kwargs": "--template_kwargs",
    "--data.chat_prompts": "--chat",
}


def read_prompts(
    options: DataOptions, tokenizer: PreTrainedTokenizerBase, context: int | None
) -> tuple[Sequence[Example], dict[str, str]]:
    """Return the prompts of `options.train` in their order, as RL would tokenize them, and what identifies them."""
    if "weight" not in map(plain_name, options.named_columns):  # sampling has no loss, so any weight is only data
        options = replace(options, ignore_columns=sorted(options.ignored_names | {"weight"}))
    with renaming_flags(_SHORTER_FLAGS):
        options = replace(options, train=lines_as_rows(options, column="prompt") or options.train)
        corpus = open_corpus("prompt", options, tokenizer, context=context, seed=0, has_rewards=False)
    require(not corpus.train[0].streamed, "--data is a stream, whose end may never come. Pass a file or a list.")
    return corpus.train[0].examples, corpus.identity
