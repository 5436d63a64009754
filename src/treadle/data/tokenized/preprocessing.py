"""Checks each row and renders it as text, ready for the tokenizer."""

import pickle
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from treadle.data.findings import Findings
from treadle.data.formats.chat import Renderer
from treadle.data.formats.columns import UnknownShape
from treadle.data.formats.endings import special_text
from treadle.data.formats.fields import LeftOut
from treadle.data.formats.messages import Message, Unrenderable
from treadle.data.formats.passages import MaskedText, prompt_passage, reply_passages
from treadle.data.formats.shapes import Chat, Item, Record, RowReader, Text, Tokens
from treadle.data.formats.template import shared_length
from treadle.data.images.keys import keys_in, mark_of
from treadle.data.images.reader import ImageReader, images_of
from treadle.data.options import DataOptions
from treadle.data.readers.rows import BadRow, PlainText, Row, check_text
from treadle.data.tokenized.tokenizer import CHUNK, BatchTokenizer
from treadle.errors import InputError

PLAIN_TEXT = "plain text"
Kind = Literal["text", "chat", "pair", "prompt"]  # what a task reads: documents, chats, preference pairs or RL prompts
_CHARACTERS_A_TOKEN = 100  # more than any vocabulary averages, so text beyond it is over-long without tokenizing


@dataclass(frozen=True)
class PreprocessConfig:
    """Everything that decides the tokens of a row."""

    kind: Kind
    options: DataOptions
    encoder: BatchTokenizer
    renderer: Renderer
    limit: int  # tokens in a sample
    columns: tuple[str, ...] = ()  # the numbers that a row's example keeps for the loss

    @property
    def window(self) -> int | None:
        """The length of a pretraining window; None for the kinds whose examples are rows."""
        return self.limit if self.kind == "text" else None

    @property
    def chat_rules(self) -> list[Any]:
        """What decides the tokens of a chat, beside the flags and the tokenizer's rules. It is for the cache's key."""
        renderer = self.renderer
        tokens = [renderer.stop_tokens, renderer.tokenizer.special_tokens_map]
        return [
            self.limit,
            renderer.template.texts,
            *tokens,
            *self.columns,
            *(self.images.rules if self.images else ()),
        ]

    @property
    def images(self) -> ImageReader | None:
        return None if self.kind == "text" else images_of(self.encoder.tokenizer)

    @cached_property
    def special(self) -> re.Pattern[str]:
        return special_text(self.encoder.tokenizer)


@dataclass
class RenderedExample:
    """An example before tokenizing; in pretraining, a document or a chunk of one."""

    id: int
    where: str
    parts: list[MaskedText | Tokens] = field(default_factory=list)
    extra: Any = None  # RL's prompt, the row's columns for rewards or the loss, and any images
    overlap: int = 0  # the ids at its start that end the chunk before
    last: bool = True
    split: bool = False  # whether the replies of one conversation needed more than one text
    has_images: bool = False

    def size(self) -> int:
        """Roughly its bytes. This decides where a stream's blocks end, so stored runs depend on the exact figure."""
        texts = sum(len(part.text if isinstance(part, MaskedText) else part.ids) for part in self.parts)
        return texts + (len(pickle.dumps(tuple(self.extra))) if self.extra else 0)


class Preprocessor:
    """Renders the rows of one source, and counts those that it leaves out."""

    def __init__(self, config: PreprocessConfig, findings: Findings) -> None:
        self.config, self.findings, self.options, self.kind = config, findings, config.options, config.kind
        self._reader = RowReader(config.kind, config.options, findings, config.columns)

    def render(self, row: Row, index: int, folder: Path) -> Iterator[RenderedExample]:
        """`folder` is where the paths of the row's images start."""
        self.findings.rows += 1
        if row.detected_encoding:
            what = f"are not UTF-8, and were read as {row.detected_encoding} (if that is wrong, pass --data.encoding)"
            self.findings.note(what, row.where)
        record = None
        try:
            if isinstance(row.value, PlainText):
                if self.kind != "text":
                    raise InputError(
                        f"{row.where} is plain text, which has no rows. Use `treadle pretrain`, or JSON Lines or CSV."
                    )
                self.findings.shapes[PLAIN_TEXT] = self.findings.shapes.get(PLAIN_TEXT, 0) + 1
                yield from self._document(row.value.blocks, index, row.where)
                return
            record = self._reader.read(row, partial(self._add_image, row.where, folder) if self.config.images else None)
            if self.kind == "text" and isinstance(item := record.items[0], Text):
                check_text(item.text)
                self._report(record.notes, row.where)
                blocks = (item.text[start : start + CHUNK] for start in range(0, len(item.text), CHUNK))
                yield from self._document(blocks, index, row.where)
            elif example := self._example(record, RenderedExample(index, row.where)):
                yield example
        except BadRow as error:
            self.refuse(error, row.where)
        except LeftOut as error:
            self.findings.note(f"were left out because they {error}", row.where)
            self.findings.left_out += [] if record else [index]
            self.findings.corrected = True
        except Unrenderable as error:
            self.findings.corrected = True
            self.findings.note(f"were dropped because they {error}", row.where)

    def _add_image(self, where: str, folder: Path, given: Any) -> int:
        assert self.config.images
        image = self.config.images.store.add(given, where, folder, self.findings.image_files)
        self.findings.images[mark_of(image.key)] = list(astuple(image))
        return image.key

    def refuse(self, error: BadRow, where: str) -> None:
        """Stop at a bad row, or count it if the user asked to go on."""
        if self.options.skip_bad_rows:
            hint = f". {error.remedy.rstrip('.')}" if isinstance(error, UnknownShape) else ""
            self.findings.note("were skipped as bad", f"{where}: {error}{hint}")
            return
        remedy = error.remedy
        if isinstance(error, UnknownShape) and self.findings.shapes:
            remedy = "The rows before it differ. Fix the row, or pass --data.skip_bad_rows true."
        raise InputError(f"{where}: {error}. {remedy}") from None

    def drop_overlong(self, where: str, length: str) -> None:
        limit = self.config.limit
        if self.options.overlong == "refuse":
            raise InputError(
                f"{where}: the row has {length} tokens, and the limit is {limit:,}. "
                "Raise --data.max_length, or pass --data.overlong drop or cut."
            )
        what = f"were dropped as longer than {limit:,} tokens (see --data.max_length and --data.overlong)"
        self.findings.note(what, where)

    def _document(self, blocks: Iterator[str], index: int, where: str) -> Iterator[RenderedExample]:
        special = False
        for text, overlap, last in self.config.encoder.chunks(blocks):
            if last and not overlap and not text.strip():
                self.findings.note("were dropped as empty", where)
                return
            special = special or self._note_special(text, where)
            yield RenderedExample(index, where, [MaskedText(text)], overlap=overlap, last=last)

    def _note_special(self, text: str, where: str) -> bool:
        if found := self.config.special.search(text):
            self.findings.note("hold the text of a special token, which becomes that token", f"{where} ({found[0]})")
        return bool(found)

    def _report(self, notes: list[str], where: str) -> None:
        for note in dict.fromkeys(notes):
            self.findings.note(note, where)

    def _example(self, record: Record, example: RenderedExample) -> RenderedExample | None:
        items, notes = record.items, record.notes
        cuts, size = self.options.overlong == "cut", sum(len(text) for item in items for text in _contents(item))
        if not cuts and size > _CHARACTERS_A_TOKEN * len(items) * max(self.config.limit, 1024):
            self.drop_overlong(example.where, "far too many")
            return None
        renderer = self.config.renderer.for_row(record.fields, notes)
        first_scored, prompt = _shared_turns(items), self._prompt_for_rewards(items[0])
        for item in items:
            if isinstance(item, Tokens):
                self._check_ids(item.ids)
                example.parts.append(item)
                continue
            if rendered := self._already_rendered(renderer, item):
                passages = [replace(rendered, verbatim=False)]
                if isinstance(item, Chat):
                    notes.append("already have the chat template in their text, so it is not applied again")
            elif isinstance(item, Text):
                passages = [self._plain(item)]
            elif self.kind == "prompt":
                passages = [prompt_passage(renderer, item.messages, item.tools, notes)]
            else:
                replies = self._scored_replies(item.messages, first_scored, notes)
                passages = reply_passages(renderer, item.messages, item.tools, replies, notes)
            example.split |= len(passages) > 1
            if self.kind == "pair":  # each side is one sample, and a reward model reads its last token
                passages = [replace(passages[-1], text=passages[-1].text[: passages[-1].spans[-1][1]])]
            for passage in passages:
                check_text(passage.text)
            example.parts += passages
            if rendered and self.kind == "prompt":
                prompt = rendered.text
        if self.kind == "prompt" or record.columns:
            example.extra = [prompt if self.kind == "prompt" else None, record.columns]
        if self.config.images and any(keys_in(text) for item in items for text in _contents(item)):
            _expand_images(example, self.config.images)
        self._report(notes, example.where)
        self.findings.corrected |= bool(notes or record.fields or "reward_model" in record.columns) or any(
            message.keys() - {"role", "content"}
            for item in items
            if isinstance(item, Chat)
            for message in item.messages
        )
        if not any(self._already_rendered(renderer, item) for item in items if isinstance(item, Chat)):
            texts = (text for item in items for text in (*_contents(item), *_beside_contents(item)))
            self._note_special("\n".join(texts), example.where)
        return example

    def _prompt_for_rewards(self, item: Item) -> str | list[Message]:
        if isinstance(item, Chat):
            return [{key: value for key, value in message.items() if key != "weight"} for message in item.messages]
        if isinstance(item, Text):
            return item.text
        return self.config.encoder.tokenizer.decode(item.ids) if self.kind == "prompt" else ""

    def _check_ids(self, ids: list[int]) -> None:
        size = self.config.encoder.size
        for token in ids:
            if type(token) is not int or not 0 <= token < size:
                raise BadRow(f"the token id {repr(token)[:40]} is outside the tokenizer's range, 0 to {size - 1}")

    def _plain(self, item: Text) -> MaskedText:
        """Text with no template. It gets an EOS, unless it ends with a stop token."""
        if not item.text.strip():
            raise BadRow("the prompt is empty" if self.kind == "prompt" else "the text is empty")
        if self.kind == "prompt":
            return MaskedText(item.text)
        text = self.config.renderer.endings.ended(item.text, self.config.encoder.tokenizer.eos_token or "")
        return MaskedText(text, [(item.start, len(text))])

    def _already_rendered(self, renderer: Renderer, item: Text | Chat) -> MaskedText | None:
        """A prompt and reply as they are, with one end token, if they have been through the template already."""
        if isinstance(item, Chat):
            prompt, reply = item.strings or ("", "")
        else:  # a pair's implied prompt takes in any words with which both replies begin
            prompt, reply = item.text[: item.start], item.text[item.start :]
        if not prompt or not (start := renderer.rendered.reply_start(prompt, reply)):
            return None
        text = renderer.rendered.with_bos(prompt + reply)
        if self.kind == "prompt":
            return MaskedText(text, templated=True)
        start, text = start + len(text) - len(prompt + reply), renderer.endings.ended(text, renderer.endings.token)
        return MaskedText(text, [(start, len(text))], templated=True)

    def _scored_replies(self, messages: list[Message], first: int, notes: list[str]) -> list[int]:
        """The indices of the messages that are in the loss, from the index `first` on."""
        replies = [index for index, message in enumerate(messages) if index >= first and message["role"] == "assistant"]
        if not replies:
            raise Unrenderable("have no assistant reply to score")
        replies = [index for index in replies if messages[index].get("weight", 1)]
        if not replies:
            raise LeftOut("have no assistant reply to score, as each has a weight of 0")
        replies = replies[-1:] if self.options.last_reply_only else replies
        blank = [i for i in replies if not (messages[i]["content"].strip() or messages[i].get("tool_calls"))]
        if blank and self.kind == "chat" and blank == replies:
            raise Unrenderable("have only empty replies")
        if blank:
            notes.append("have an empty reply")
        return replies


def _expand_images(example: RenderedExample, images: ImageReader) -> None:
    """Put the processor's text in place of the marks, and keep with the example which images those were."""
    passages = [part for part in example.parts if isinstance(part, MaskedText)]
    *others, longest = sorted((images.counts(passage.text) for passage in passages), key=len)
    if any(counts != longest[: len(counts)] for counts in others):
        raise BadRow("the row's conversations differ in their images")
    for passage in passages:
        ends = {at: len(images.expand(passage.text[:at])) for span in passage.spans for at in span}
        passage.text, passage.spans = images.expand(passage.text), [(ends[a], ends[b]) for a, b in passage.spans]
    if longest:
        example.extra, example.has_images = [*(example.extra or [None, {}]), [images.token, longest]], True


def _shared_turns(items: list[Item]) -> int:
    """In a pair, the turns that both sides share are its prompt. The last of a side never is."""
    chats = [item.messages for item in items if isinstance(item, Chat)]
    return min(shared_length(*chats), *(len(chat) - 1 for chat in chats)) if len(chats) == 2 else 0


def _contents(item: Item) -> list[str]:
    if isinstance(item, Chat):
        return [message["content"] for message in item.messages]
    return [item.text] if isinstance(item, Text) else []


def _beside_contents(item: Item) -> list[str]:
    if not isinstance(item, Chat):
        return []
    others = (message.get(key) for message in item.messages for key in ("reasoning_content", "tool_calls"))
    return [str(value) for value in (item.tools, *others) if value]
