"""Checks each row and renders it as text, ready for the tokenizer."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from treadle.data.findings import Findings
from treadle.data.formats.chat import Renderer
from treadle.data.formats.endings import special_text
from treadle.data.formats.items import Chat, Item, Text, Tokens
from treadle.data.formats.messages import Message, Unrenderable
from treadle.data.formats.passages import MaskedText, PassageWriter
from treadle.data.formats.shapes import Record, RowReader
from treadle.data.formats.template import GIVE_A_TEMPLATE, shared_length
from treadle.data.images.keys import keys_in, mark_of
from treadle.data.images.reader import ImageReader, images_of
from treadle.data.options import DataOptions
from treadle.data.readers.rows import (
    BadRow,
    Expected,
    LeftOut,
    PlainText,
    Refusal,
    Row,
    check_text,
)
from treadle.data.tokenized.chunks import CHUNK_CHARACTERS, cut_into_chunks
from treadle.data.tokenized.rendered_example import ExampleImages, Extras, RenderedExample
from treadle.data.tokenized.screening import NothingToScore, Screening
from treadle.data.tokenized.tokenizer import BatchTokenizer
from treadle.errors import InputError

PLAIN_TEXT = "plain text"  # the shape of a text file that is one document
# A task reads documents, chats, preference pairs, RL prompts, or a classifier's texts with or without their labels.
Kind = Literal["text", "chat", "pair", "prompt", "labelled", "unlabelled"]
CLASSIFIER_KINDS = ("labelled", "unlabelled")

# No vocabulary averages this many characters a token, so a longer row is known to be over-long without tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 100
_MIN_LIMIT_FOR_ESTIMATE = 1024  # tokens; over fewer, an average says too little

_NO_TEMPLATE = Refusal("are conversations, and the tokenizer has no chat template", remedy=GIVE_A_TEMPLATE)
_UNSCORED_IN_PAIR = Refusal(
    "are pairs that differ in several replies, of which only the last can be scored, as the template rewrites the rest",
    remedy="Pass --data.last_reply_only true, or a template that keeps earlier turns with --data.template.",
)


@dataclass(frozen=True)
class PreprocessConfig:
    """Everything that decides the tokens of a row."""

    kind: Kind
    options: DataOptions
    encoder: BatchTokenizer
    renderer: Renderer
    limit: int  # the most tokens in a sample
    columns: tuple[str, ...] = ()  # the columns of numbers that a row's example keeps for the loss
    needs_verdict: bool = False  # whether the `label` among them must say that a reply is good or bad, as in KTO
    # This is true for a run that began under earlier rules for reading rows. It keeps them, and no `Refusal` stops it.
    earlier_rules: bool = False
    has_rewards: bool = False  # whether the rows' other columns go to rewards or to an environment
    document_end: int | None = None  # the token that ends each document
    # This is set if chats may have documents among them. Each of those is cut into windows of so many tokens.
    document_window: int | None = None

    @property
    def takes_documents(self) -> bool:
        """Return whether a plain text is read as a document, all of which is scored however long it is."""
        return self.expected != "rows"

    @property
    def expected(self) -> Expected:
        """Return what the readers should expect of a file that is named as text."""
        if self.kind == "text":
            return "documents"
        return "either" if self.document_window else "rows"

    @property
    def window(self) -> int | None:
        """Return the length of a pretraining window, or None for the kinds whose examples are rows."""
        return self.limit if self.kind == "text" else None

    @property
    def images(self) -> ImageReader | None:
        """Return the reader of the rows' images, or None if the model or the task takes no images."""
        if self.kind == "text":
            return None
        return images_of(self.encoder.tokenizer)

    @cached_property
    def special_token_pattern(self) -> re.Pattern[str]:
        """Return a pattern that finds the text of any special token, such as `<|im_end|>`."""
        return special_text(self.encoder.tokenizer)


class Preprocessor:
    """Renders the rows of one source, and counts in `findings` those that it leaves out or has doubts about.

    It reads on past a fault, so its user must call `screening.require_sound` before any example is trained on.
    """

    header_names: frozenset[str] = frozenset()  # further names of columns, by which a table's header is recognised

    def __init__(self, config: PreprocessConfig, findings: Findings) -> None:
        self.config = config
        self.findings = findings
        self.options = config.options
        self.kind = config.kind
        self.screening = Screening(
            config.options, findings, is_for_rl=config.has_rewards, earlier_rules=config.earlier_rules
        )
        if config.earlier_rules and config.options.skip_bad_rows:  # a row that was skipped as bad may now be read
            findings.corrected = True
        self._reader = RowReader(
            config.kind,
            config.options,
            findings,
            numbers=config.columns,
            needs_verdict=config.needs_verdict,
            has_rewards=config.has_rewards,
            mixes_documents=config.document_window is not None,
            template=config.renderer.template,
            earlier_rules=config.earlier_rules,
        )

    def render(self, row: Row, row_id: int, folder: Path) -> Iterator[RenderedExample]:
        """Yield the row's example, or its chunks if it is a document, or nothing if it is left out.

        The paths of the row's images are relative to `folder`.
        """
        self.screening.begin_row()
        if row.detected_encoding:
            what = f"are not UTF-8, and were read as {row.detected_encoding} (if that is wrong, pass --data.encoding)"
            self.findings.note(what, row.where)
        try:
            yield from self._render_row(row, row_id, folder)
        except BadRow as error:
            self.screening.skip_or_refuse(error, row.where)
        except LeftOut as error:
            self.findings.note(f"were left out because they {error}", row.where)
            self.findings.corrected = True
        except Unrenderable as error:
            self.findings.corrected = True
            self.screening.drop_unrenderable(error, row.where)

    def drop_overlong(self, where: str, *, length: str) -> None:
        """Count a row that is too long. `length` is for the message."""
        self.screening.drop_overlong(where, length=length, limit=self.config.limit)

    def _render_row(self, row: Row, row_id: int, folder: Path) -> Iterator[RenderedExample]:
        if isinstance(row.value, PlainText):
            yield from self._render_text_file(row.value, row_id, row.where)
            return
        try:
            record = self.read_record(row, folder)
        except LeftOut:  # a column marks the row as unwanted, which an earlier release did not honour
            self.findings.left_out.append(row_id)
            raise
        yield from self.render_record(record, row_id, row.where)

    def read_record(self, row: Row, folder: Path) -> Record:
        """Return the content of a row, whose images' paths are relative to `folder`."""
        images = self.config.images
        if images is None:
            return self._reader.read(row)
        if self.options.image_root:
            folder = Path(self.options.image_root).expanduser()
        return self._reader.read(row, add_image=partial(self._add_image, images, row.where, folder))

    def _add_image(self, images: ImageReader, where: str, folder: Path, given: object) -> int:
        """Check an image of a row, record it for the token cache, and return its key."""
        image = images.store.add(given, where, folder=folder, stamps=self.findings.image_files)
        self.findings.images[mark_of(image.key)] = list(astuple(image))
        return image.key

    def _render_text_file(self, file: PlainText, row_id: int, where: str) -> Iterator[RenderedExample]:
        if not self.config.takes_documents or self.config.columns:
            raise InputError(
                f"{where} is plain text, and this run needs rows. Give it JSON Lines or CSV, or train on the text with "
                "`treadle pretrain` or `treadle sft`."
            )
        self.findings.shapes[PLAIN_TEXT] = self.findings.shapes.get(PLAIN_TEXT, 0) + 1
        yield from self._render_document(file.blocks, row_id, where)

    def render_record(self, record: Record, row_id: int, where: str) -> Iterator[RenderedExample]:
        """Do as `render` does for a row that has been read, but raise any fault."""
        first = record.items[0]
        if isinstance(first, Text) and self._is_document(first):
            yield from self._render_document_row(first.text, record, row_id, where)
            return
        contents = _contents_of(record.items)
        if self.options.overlong != "cut" and self._is_far_too_long(contents, item_count=len(record.items)):
            self.drop_overlong(where, length="far too many")
            return
        example = self._render_example(record, contents, row_id, where)
        if record.is_cut_off:
            example.parts[-1] = self._without_end_token(example.parts[-1])
            self.findings.note("were cut off while they were sampled, and get no end token", where)
        yield example

    def _is_document(self, item: Text) -> bool:
        """Return whether a row's text is a document. Among chats, it may also be a chat that is written out already."""
        if self.kind == "text":
            return True
        has_prompt = item.start > 0
        if has_prompt or not self.config.takes_documents:
            return False
        return not self.config.renderer.rendered.reply_start(item.text, "")

    def _render_document_row(self, text: str, record: Record, row_id: int, where: str) -> Iterator[RenderedExample]:
        """Yield the chunks of a row's text, each with the row's weight and with the columns that the loss reads."""
        check_text(text)
        self.screening.count_notes(record.notes, where)
        if self.kind == "chat":  # white space after an end token that the row has written itself would hide that token
            text = self.config.renderer.endings.ended(text, "")
        blocks = (text[start : start + CHUNK_CHARACTERS] for start in range(0, len(text), CHUNK_CHARACTERS))
        for chunk in self._render_document(blocks, row_id, where):
            chunk.weight = record.weight
            if record.columns:
                chunk.extras = self._extras(record)
            yield chunk

    def _without_end_token(self, part: MaskedText | Tokens) -> MaskedText | Tokens:
        """Return a sample without the token that ends its last reply, which would teach the model to stop there."""
        if isinstance(part, Tokens):
            return part
        *earlier_spans, (start, end) = part.spans
        special_tokens = list(self.config.special_token_pattern.finditer(part.text, start, end))
        if not special_tokens:
            return part
        reply_end = special_tokens[-1].start()
        return replace(part, text=part.text[:reply_end], spans=[*earlier_spans, (start, reply_end)])

    def _render_document(self, blocks: Iterator[str], row_id: int, where: str) -> Iterator[RenderedExample]:
        """Yield the chunks of the document that consists of these blocks."""
        has_special_token = False
        for chunk in cut_into_chunks(blocks, self.config.encoder.ids):
            is_whole_document = chunk.is_last and not chunk.overlap
            if is_whole_document and not chunk.text.strip():
                self.findings.note("were dropped as empty", where)
                return
            if not has_special_token:  # a document is counted only once
                has_special_token = self._note_special_token(chunk.text, where)
            parts: list[MaskedText | Tokens] = [MaskedText(chunk.text)]
            yield RenderedExample(
                row_id, where, parts, is_document=True, overlap=chunk.overlap, is_last_chunk=chunk.is_last
            )

    def _is_far_too_long(self, contents: list[str], *, item_count: int) -> bool:
        max_tokens = item_count * max(self.config.limit, _MIN_LIMIT_FOR_ESTIMATE)
        return sum(map(len, contents)) > _MAX_CHARACTERS_PER_TOKEN * max_tokens

    def _render_example(self, record: Record, contents: list[str], row_id: int, where: str) -> RenderedExample:
        """Return the example of a row that is not a document. `contents` are the texts of its items and messages."""
        renderer = self.config.renderer.for_row(record.fields, record.notes)
        first_scored = _shared_turn_count(record.items)
        extras = self._extras(record)
        parts: list[MaskedText | Tokens] = []
        is_split = False
        has_templated_chat = False
        for item in record.items:
            if isinstance(item, Tokens):
                self._check_token_ids(item.ids)
                parts.append(item)
                continue
            templated = self._already_templated(renderer, item)
            if templated is None:
                passages = self._render_item(renderer, item, first_scored=first_scored, notes=record.notes)
            else:
                passages = [templated]
                if self.kind == "prompt":
                    extras = replace(extras, prompt=_templated_prompt(item, templated), messages=None)
                if isinstance(item, Chat):
                    has_templated_chat = True
                    record.notes.append("already have the chat template in their text, so it is not applied again")
            if len(passages) > 1:
                is_split = True
            if self.kind == "pair":  # each side is one sample, and a reward model reads its last token
                if len(passages) > 1:
                    record.notes.append(_UNSCORED_IN_PAIR)
                passages = [_up_to_end_of_loss(passages[-1])]
            for passage in passages:
                check_text(passage.text)
            parts.extend(passages)

        if self.config.images and any(keys_in(text) for text in contents):
            extras = replace(extras, images=_expand_image_marks(parts, self.config.images))
        has_extras = self.kind == "prompt" or extras.columns or extras.images

        self.screening.count_notes(record.notes, where)
        if _may_be_corrected(record):
            self.findings.corrected = True
        if not has_templated_chat:  # such a text holds special tokens on purpose
            self._note_special_token(_all_text_of(record.items), where)
        return RenderedExample(
            row_id, where, parts, extras=extras if has_extras else None, is_split=is_split, weight=record.weight
        )

    def _render_item(
        self, renderer: Renderer, item: Text | Chat, *, first_scored: int, notes: list[str]
    ) -> list[MaskedText]:
        """Return the texts of an item's samples. Of a conversation, the loss begins at the message `first_scored`."""
        if isinstance(item, Text):
            return [self._without_template(item)]
        turn_count = len([message for message in item.messages if message["role"] != "system"])
        if not renderer.templated and not item.strings and turn_count > 1:
            notes.append(_NO_TEMPLATE)
        writer = PassageWriter(renderer=renderer, notes=notes, earlier_rules=self.config.earlier_rules)
        if self.kind == "prompt":
            return [writer.prompt(item.messages, item.tools)]
        replies = self._scored_replies(item.messages, first_scored, notes)
        return writer.replies(item.messages, item.tools, replies)

    def _without_template(self, item: Text) -> MaskedText:
        """Return a text that gets no chat template. Unless it is a prompt or ends with a stop token, it gets an EOS."""
        if not item.text.strip():
            raise BadRow("the prompt is empty" if self.kind == "prompt" else "the text is empty")
        if self.kind == "prompt":
            return MaskedText(item.text)
        eos = self.config.encoder.tokenizer.eos_token or ""
        text = self.config.renderer.endings.ended(item.text, eos)
        return MaskedText(text, spans=[(item.start, len(text))])

    def _already_templated(self, renderer: Renderer, item: Text | Chat) -> MaskedText | None:
        """Return the item's text with a BOS and one end token if it has been through the template, or else None."""
        if isinstance(item, Chat):
            prompt, reply = item.strings or ("", "")
        else:  # a pair's implied prompt takes in any words with which both replies begin
            prompt = item.text[: item.start]
            reply = item.text[item.start :]
        if not prompt:
            return None
        reply_start = renderer.rendered.reply_start(prompt, reply)
        if not reply_start:
            return None
        text = renderer.rendered.with_bos(prompt + reply)
        if self.kind == "prompt":
            return MaskedText(text, templated=True, verbatim=False)
        added_bos_length = len(text) - len(prompt) - len(reply)
        text = renderer.endings.ended(text, renderer.endings.token)
        return MaskedText(text, spans=[(added_bos_length + reply_start, len(text))], templated=True, verbatim=False)

    def _scored_replies(self, messages: list[Message], first: int, notes: list[str]) -> list[int]:
        """Return the indices of the messages that the loss covers, from the index `first` on."""
        replies = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
        if not replies:
            raise NothingToScore("have no assistant reply to score")
        replies = [index for index in replies if messages[index].get("weight", 1)]
        if not replies:
            raise LeftOut("have no assistant reply to score, as each has a weight of 0")
        if self.options.last_reply_only:
            replies = replies[-1:]
        empty_replies = [index for index in replies if _is_empty_reply(messages[index])]
        if self.kind == "chat" and empty_replies == replies:
            raise NothingToScore("have only empty replies")
        if empty_replies:
            notes.append("have an empty reply")
        return replies

    def _extras(self, record: Record) -> Extras:
        """Return the row's columns, and in RL its prompt as the reward functions and the environments need it."""
        item = record.items[0]
        if self.kind != "prompt":
            return Extras(prompt=None, columns=record.columns)
        if isinstance(item, Text):
            return Extras(prompt=item.text, columns=record.columns)
        if isinstance(item, Tokens):
            return Extras(prompt=self.config.encoder.tokenizer.decode(item.ids), columns=record.columns)
        messages = [_without_weight(message) for message in item.messages]
        extras = Extras(prompt=messages, columns=record.columns)
        if item.reward_prompt is not None:
            extras = replace(extras, prompt=item.reward_prompt)
            if self.config.renderer.templated or len(messages) > 1:
                extras = replace(extras, messages=messages)
        if not self.config.earlier_rules:  # the digest of the data covers the extras
            extras = replace(extras, tools=item.tools)
        return extras

    def _check_token_ids(self, ids: list[int]) -> None:
        size = self.config.encoder.vocabulary_size
        for token in ids:
            if type(token) is not int or not 0 <= token < size:
                raise BadRow(f"the token id {repr(token)[:40]} is outside the tokenizer's range, 0 to {size - 1}")

    def _note_special_token(self, text: str, where: str) -> bool:
        """Count the row if the text holds that of a special token, and return whether it does."""
        found = self.config.special_token_pattern.search(text)
        if found is None:
            return False
        self.findings.note("hold the text of a special token, which becomes that token", f"{where} ({found[0]})")
        return True


def _expand_image_marks(parts: list[MaskedText | Tokens], reader: ImageReader) -> ExampleImages | None:
    """Replace each image's mark in the texts by the processor's text for it, and return which images those were."""
    passages = [part for part in parts if isinstance(part, MaskedText)]
    images_by_passage = [reader.token_counts(passage.text) for passage in passages]
    # One list serves all of an example's samples, so each sample's images must be the first ones of that list.
    all_images = max(images_by_passage, key=len)
    for images in images_by_passage:
        if images != all_images[: len(images)]:
            raise BadRow("the row's conversations differ in their images")
    for passage in passages:
        spans = []
        for start, end in passage.spans:
            expanded_start = len(reader.expand_marks(passage.text[:start]))
            expanded_end = len(reader.expand_marks(passage.text[:end]))
            spans.append((expanded_start, expanded_end))
        passage.spans = spans
        passage.text = reader.expand_marks(passage.text)
    if not all_images:
        return None
    return ExampleImages(placeholder=reader.token, counts=all_images)


def _shared_turn_count(items: list[Item]) -> int:
    """Return how many messages form the prompt of a pair: those that both sides share, but never a side's last."""
    chats = [item.messages for item in items if isinstance(item, Chat)]
    if len(chats) != 2:
        return 0
    chosen, rejected = chats
    return min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)


def _templated_prompt(item: Text | Chat, templated: MaskedText) -> str:
    """Return what reward functions get for a prompt that had been through the chat template already."""
    if isinstance(item, Chat) and item.reward_prompt is not None:
        return item.reward_prompt
    return templated.text


def _up_to_end_of_loss(passage: MaskedText) -> MaskedText:
    _, loss_end = passage.spans[-1]
    return replace(passage, text=passage.text[:loss_end])


def _may_be_corrected(record: Record) -> bool:
    """Return whether a row has anything that an earlier release may have read differently. See `Findings.corrected`."""
    if record.notes or record.fields or "reward_model" in record.columns:
        return True
    for item in record.items:
        if isinstance(item, Chat) and any(message.keys() - {"role", "content"} for message in item.messages):
            return True
    return False


def _is_empty_reply(message: Message) -> bool:
    return not message["content"].strip() and not message.get("tool_calls")


def _without_weight(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "weight"}


def _contents_of(items: list[Item]) -> list[str]:
    """Return the text of each plain item, and the content of each message of the others."""
    contents = []
    for item in items:
        if isinstance(item, Text):
            contents.append(item.text)
        elif isinstance(item, Chat):
            for message in item.messages:
                contents.append(message["content"])
    return contents


def _all_text_of(items: list[Item]) -> str:
    """Return all of a row's text that can reach the model, which includes its tools, reasoning and tool calls."""
    texts = []
    for item in items:
        texts.extend(_contents_of([item]))
        if not isinstance(item, Chat):
            continue
        if item.tools:
            texts.append(str(item.tools))
        for message in item.messages:
            for key in ("reasoning_content", "tool_calls"):
                if message.get(key):
                    texts.append(str(message[key]))
    return "\n".join(texts)
