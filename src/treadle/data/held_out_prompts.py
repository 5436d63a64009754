"""Makes prompts of held-out chats and pairs, so that `--eval.reward` can score the model's own replies to them.

Such a prompt is a row without its last reply, in the form that RL gives its prompts. The token cache keeps only a
chat's tokens, so the rows are read again from their source.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from treadle.data.corpus import Corpus, TokenizedSource
from treadle.data.findings import Findings
from treadle.data.formats.cells import is_empty
from treadle.data.formats.items import Chat, Item, Text, Tokens
from treadle.data.formats.shapes import Record
from treadle.data.loader.stream import tokenize_block
from treadle.data.readers.rows import Row
from treadle.data.readers.sources import Shard
from treadle.data.sample import Example
from treadle.data.tokenized.preprocessing import PreprocessConfig, Preprocessor
from treadle.data.tokenized.rendered_example import RenderedExample
from treadle.data.tokenized.views import TableExamples

Role = Literal["valid", "test"]


def held_out_prompts(
    corpus: Corpus, role: Role, *, max_examples: int | None, answer_columns: Sequence[str]
) -> dict[str, list[Example]]:
    """Return the prompts among the first `max_examples` of each validation set, or of each test set, by its name.

    A row that has none of the `answer_columns` gets its reply, or a pair its chosen reply, as the first of them.
    """
    example_sets = corpus.valid if role == "valid" else corpus.test
    if not example_sets:
        return {}
    sources = [source for source in corpus.sources if source.role == role]
    prompt_sets = {}
    # A set without a source of its own is a share of a training source.
    for (name, examples), source in zip(example_sets.items(), sources or corpus.train, strict=True):
        row_ids = {example.id for example in examples[:max_examples] if _may_give_prompt(example, corpus.config)}
        prompt_sets[name] = _prompts_of(source, row_ids, corpus.config, answer_columns)
    return prompt_sets


def _may_give_prompt(example: Example, config: PreprocessConfig) -> bool:
    """Return false for a document, and for one of KTO's bad replies, which must never be taken for the right answer."""
    is_bad_reply = config.needs_verdict and not example.columns["label"]
    return not (example.is_document or is_bad_reply)


def _prompts_of(
    source: TokenizedSource, row_ids: set[int], config: PreprocessConfig, answer_columns: Sequence[str]
) -> list[Example]:
    # These rows have been checked and reported already, so nobody reads the findings.
    reader = Preprocessor(replace(config, has_rewards=True), Findings())
    limit = config.limit - 1  # A prompt that fills the context would leave no space for a reply.
    writer = Preprocessor(replace(config, kind="prompt", columns=(), limit=limit, document_window=None), Findings())
    rendered: list[RenderedExample] = []
    for row_id, row, shard in _rows_with_ids(source, row_ids, config):
        record = reader.read_record(row, shard.folder)
        parts = _prompt_and_reply(record.items[0], config)
        if parts is None:
            continue
        prompt, reply = parts
        columns = dict(record.columns)
        if all(is_empty(columns.get(name)) for name in answer_columns):
            columns[answer_columns[0]] = reply or None
        prompt_record = Record([prompt], fields=record.fields, notes=[], columns=columns)
        rendered.extend(writer.render_record(prompt_record, row_id, row.where))
    return list(TableExamples(tokenize_block(rendered, writer)))


def _rows_with_ids(
    source: TokenizedSource, row_ids: set[int], config: PreprocessConfig
) -> Iterator[tuple[int, Row, Shard]]:
    """Yield the rows that have these indices in the source, and read no further than the last of them."""
    last_id = max(row_ids, default=-1)
    row_id = 0
    for shard in source.shards:
        for row in shard.rows(config.expected):
            if row_id > last_id:
                return
            if row_id in row_ids:
                yield row_id, row, shard
            row_id += 1


def _prompt_and_reply(item: Item, config: PreprocessConfig) -> tuple[Item, str] | None:
    """Return what comes before the item's last scored reply, and that reply's text. A whole text has neither."""
    if isinstance(item, Chat):
        return _split_chat(item, config)
    if isinstance(item, Text):
        if not item.start:
            return None
        return Text(item.text[: item.start]), item.text[item.start :]
    starts = [index for index in range(1, len(item.ids)) if item.scored[index] and not item.scored[index - 1]]
    if not starts:
        return None
    start = starts[-1]
    reply_ids = [token for token, is_scored in zip(item.ids[start:], item.scored[start:], strict=True) if is_scored]
    reply = config.encoder.tokenizer.decode(reply_ids, skip_special_tokens=True)
    return Tokens(item.ids[:start], scored=[False] * start), str(reply)


def _split_chat(chat: Chat, config: PreprocessConfig) -> tuple[Chat, str] | None:
    last = 0
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant" and message.get("weight", 1):
            last = index
    if not last:
        return None
    messages = chat.messages[:last]
    reply = chat.messages[last]["content"]
    prefilled = chat.messages[last].get("prefilled", 0)  # The row's prompt has begun the reply with so many characters.
    if prefilled:
        messages.append({"role": "assistant", "content": reply[:prefilled]})

    prompt = Chat(messages, tools=chat.tools)
    if chat.strings:
        prompt.strings = (chat.strings[0], "")
        if not config.options.system:  # As in RL, a reward function then gets a string prompt as a string.
            prompt.reward_prompt = chat.strings[0]
    return prompt, reply[prefilled:]
