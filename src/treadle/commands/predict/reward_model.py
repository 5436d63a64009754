"""Scores rows with a reward model. Each is a chat, or a prompt with its reply, and gets the same score as in RL."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch

from treadle.commands.predict.output import Prediction
from treadle.commands.predict.progress import in_blocks
from treadle.data.findings import Findings
from treadle.data.formats.chat import Renderer
from treadle.data.formats.fields import WEIGHTS
from treadle.data.formats.items import Chat
from treadle.data.formats.labels import LABEL_COLUMNS
from treadle.data.formats.messages import Unrenderable
from treadle.data.formats.shapes import Record, RowReader
from treadle.data.options import DataOptions
from treadle.data.readers.rows import BadRow, PlainText, check_text, plain_name
from treadle.data.readers.sources import describe, find_shards
from treadle.data.tokenized.screening import Screening
from treadle.errors import InputError, require
from treadle.rollout.rewards.model import FrozenRewardModel
from treadle.rollout.rewards.scorers import ChatTokens

logger = logging.getLogger(__name__)


def score_rows(model: str, options: DataOptions, *, device: torch.device, dtype: torch.dtype) -> Iterator[Prediction]:
    """Yield the score of each row of `options.train`, or None as that of a skipped row."""
    reward_model = FrozenRewardModel(
        model, device=device, check_stop=lambda: None, offload=False, quantization=None, commits={}, dtype=dtype
    )
    chats = _read_chats(options, reward_model.renderer)
    rows = range(len(chats))
    for block in in_blocks(rows):
        readable = {row: chat for row in block if (chat := chats[row]) is not None}
        scores = reward_model.score_tokens(list(readable.values()), row_numbers=[row + 1 for row in readable])
        score_by_row = dict(zip(readable, scores, strict=True))
        for row in block:
            yield {"score": score_by_row.get(row)}


def _read_chats(options: DataOptions, renderer: Renderer) -> list[ChatTokens | None]:
    """Return the tokens of each row, which is read as fine-tuning reads it, or None for a row that is skipped."""
    # Every row is scored, whether or not it is marked as one to train on.
    marks = set(LABEL_COLUMNS + WEIGHTS).difference(map(plain_name, options.named_columns))
    options = replace(options, ignore_columns=sorted(options.ignored_names | marks))
    findings = Findings()
    screening = Screening(options, findings, is_for_rl=False, earlier_rules=False)
    reader = RowReader(
        "chat",
        options,
        findings,
        numbers=(),
        needs_verdict=False,
        has_rewards=False,
        mixes_documents=False,
        template=renderer.template,
        earlier_rules=False,
    )
    shards = find_shards(options.train, "train", options)
    chats: list[ChatTokens | None] = []
    for shard in shards:
        for row in shard.rows():
            require(
                not isinstance(row.value, PlainText),
                f"{row.where} is plain text, and a reward model scores chats, or prompts with their replies.",
            )
            screening.begin_row()
            try:
                record = reader.read(row)
                tokens = _tokens_of(record, renderer)
                screening.count_notes(record.notes, row.where)
                chats.append(tokens)
            except BadRow as error:
                screening.skip_or_refuse(error, row.where)
                chats.append(None)
            except Unrenderable as error:
                screening.skip_or_refuse(BadRow(f"it is among the rows that {error}"), row.where)
                chats.append(None)
    screening.require_sound()
    require(chats, f"--data: {describe(shards)} has no rows.")
    logger.info("%s: %s rows, read as %s.", describe(shards), f"{len(chats):,}", " and ".join(findings.shapes))
    for warning in findings.warnings().values():
        logger.warning("%s", warning)
    return chats


def _tokens_of(record: Record, renderer: Renderer) -> ChatTokens:
    [chat] = record.items
    if not isinstance(chat, Chat) or chat.messages[-1]["role"] != "assistant":
        remedy = (
            "Give a chat that ends with the reply, or name the columns with --data.prompt_field and .response_field."
        )
        raise BadRow("the row has no prompt with a reply for the reward model to score", remedy)
    for message in chat.messages:
        check_text(message["content"])
    try:
        return tuple(renderer.for_row(record.fields, record.notes).chat_tokens(chat.messages, chat.tools))
    except InputError as error:
        raise BadRow(str(error).rstrip(".")) from None
