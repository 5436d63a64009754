"""Renders a classifier's rows, and tokenizes them as a `pipeline` does, with the tokenizer's own special tokens."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import cast

import numpy as np

from treadle.data.findings import Findings
from treadle.data.formats.items import Chat
from treadle.data.formats.labelled.columns import HEADER_NAMES
from treadle.data.formats.labelled.reader import LabelledReader
from treadle.data.formats.passages import MaskedText
from treadle.data.formats.prelude import SYSTEM_PUT_IN, TOOLS_PUT_IN
from treadle.data.readers.rows import BadRow, PlainText, Row, check_text
from treadle.data.tokenized.examples import TokenizedExample, batched
from treadle.data.tokenized.preprocessing import PreprocessConfig, Preprocessor
from treadle.data.tokenized.rendered_example import Extras, RenderedExample
from treadle.data.tokenized.tokenizer import MaskedIds
from treadle.errors import require

_BATCH_CHARACTERS = 1 << 20
_BATCH_EXAMPLES = 2048
_MAX_CHARACTERS_PER_TOKEN = 100  # No vocabulary averages so many, so the rest of a longer text need not be tokenized.
_KEPT_CHARACTERS = 1000  # of a text, for the files of an evaluation


@dataclass(frozen=True)
class _Encoded:
    """The tokenizer's output for one row."""

    ids: list[int]
    token_types: list[int] | None  # None if all are 0


class LabelledPreprocessor(Preprocessor):
    """Renders and tokenizes the rows of one source. Each becomes one sample, which is scored at its last token."""

    header_names = HEADER_NAMES

    def __init__(self, config: PreprocessConfig, findings: Findings) -> None:
        super().__init__(config, findings)
        has_labels = config.kind == "labelled"
        self._rows = LabelledReader(config.options, findings, has_labels=has_labels, template=config.renderer.template)
        # A tokenizer keeps the limit of its last call, and the run's own is saved with the model.
        self._tokenizer = copy.deepcopy(config.encoder.tokenizer)
        self._unknown_token = self._tokenizer.unk_token_id

    def _render_row(self, row: Row, row_id: int, folder: Path) -> Iterator[RenderedExample]:
        require(
            not isinstance(row.value, PlainText),
            f"{row.where} is plain text, which has no labels. Save the texts and their labels as CSV or JSON Lines.",
        )
        read = self._rows.read(row)
        if isinstance(read.content, Chat):
            texts = [MaskedText(self._chat_text(read.content, read.notes), templated=True)]
        else:
            texts = [MaskedText(text) for text in read.content]
        whole = "\n\n".join(part.text for part in texts)
        check_text(whole)
        self.screening.count_notes(read.notes, row.where)
        if not texts[0].templated:
            self._note_special_token(whole, row.where)
        extras = Extras(prompt=_shortened(whole), columns={"label": read.label})
        yield RenderedExample(row_id, row.where, list(texts), extras=extras, weight=read.weight)

    def _chat_text(self, chat: Chat, notes: list[str]) -> str:
        """Return the conversation as `apply_chat_template` writes it."""
        renderer = self.config.renderer
        if not renderer.templated:
            remedy = "Give each row as a text or a pair of texts, or pass a template with --data.template."
            raise BadRow("the row is a conversation, and the tokenizer has no chat template", remedy)
        if renderer.template.puts_in_system(chat.messages):
            notes.append(SYSTEM_PUT_IN)
        if renderer.template.puts_in_tools(chat.messages, chat.tools):
            notes.append(TOOLS_PUT_IN)
        return renderer.template.render(chat.messages, chat.tools)

    def tokenize(self, examples: Iterable[RenderedExample]) -> Iterator[TokenizedExample]:
        """Yield the examples with their samples, and leave out those that are dropped."""
        for batch in batched(examples, max_size=_BATCH_CHARACTERS, max_examples=_BATCH_EXAMPLES):
            for _, grouped in groupby(batch, key=_form_of):
                alike = list(grouped)
                for example, whole in zip(alike, self._encode(alike, max_length=None), strict=True):
                    encoded = self._within_limit(example, whole)
                    if encoded is not None:
                        self._note_unknown_tokens(example, encoded)
                        self._count_labels(example)
                        yield _with_sample(example, encoded)

    def _encode(self, examples: list[RenderedExample], *, max_length: int | None) -> list[_Encoded]:
        """Tokenize examples of one form. With `max_length`, the tokenizer cuts the longer text of a pair first."""
        text_count, is_chat = _form_of(examples[0])
        most_characters = self.config.limit * _MAX_CHARACTERS_PER_TOKEN
        cuts_the_end = not is_chat and self._tokenizer.truncation_side == "right"
        kept = slice(most_characters if cuts_the_end else None)
        sides = [[_texts_of(example)[side].text[kept] for example in examples] for side in range(text_count)]
        output = self._tokenizer(
            *sides,
            add_special_tokens=not is_chat,
            truncation=max_length is not None,
            max_length=max_length,
            return_attention_mask=False,
            verbose=False,
        )
        all_types = output.get("token_type_ids", [[]] * len(examples))
        encoded = []
        for ids, token_types in zip(output["input_ids"], all_types, strict=True):
            encoded.append(_Encoded(ids, token_types if any(token_types) else None))
        return encoded

    def _within_limit(self, example: RenderedExample, encoded: _Encoded) -> _Encoded | None:
        """Apply --data.overlong, which for a classifier is `cut` by default. Return None for a row that is dropped."""
        limit = self.config.limit
        if not encoded.ids:
            self.screening.skip_or_refuse(BadRow("the tokenizer makes no token of the text"), example.where)
            return None
        if len(encoded.ids) <= limit:
            return encoded
        if self.options.overlong in ("drop", "refuse"):
            self.drop_overlong(example.where, length=f"{len(encoded.ids):,}")
            return None
        text_count, is_chat = _form_of(example)
        if is_chat:  # The latest turn is what is judged. The first token stays, since it may be the BOS.
            self.findings.note(f"were cut to their last {limit:,} tokens (see --data.max_length)", example.where)
            return _Encoded([encoded.ids[0], *encoded.ids[1 - limit :]], token_types=None)
        special_count = self._tokenizer.num_special_tokens_to_add(pair=text_count == 2)
        require(
            limit >= special_count + text_count,
            f"--data.max_length {limit} leaves no space for text beside the tokenizer's special tokens. Raise it.",
        )
        self.findings.note(f"were cut to {limit:,} tokens (see --data.max_length)", example.where)
        return self._encode([example], max_length=limit)[0]

    def _note_unknown_tokens(self, example: RenderedExample, encoded: _Encoded) -> None:
        if encoded.ids.count(self._unknown_token) > len(encoded.ids) / 2:
            what = "are mostly unknown to the tokenizer, so they may need a model for their language"
            self.findings.note(what, example.where)

    def _count_labels(self, example: RenderedExample) -> None:
        assert example.extras is not None
        label = example.extras.columns["label"]
        if label is None:
            return
        names = [label]
        if isinstance(label, list):
            self.findings.has_label_lists = True
            names = label
        for name in names:
            self.findings.labels[name] = self.findings.labels.get(name, 0) + 1


def _texts_of(example: RenderedExample) -> list[MaskedText]:
    return cast(list[MaskedText], example.parts)


def _form_of(example: RenderedExample) -> tuple[int, bool]:
    """Return how many texts the example has, and whether it is a conversation. One call tokenizes only one form."""
    texts = _texts_of(example)
    return len(texts), texts[0].templated


def _with_sample(example: RenderedExample, encoded: _Encoded) -> TokenizedExample:
    assert example.extras is not None
    length = len(encoded.ids)
    sample = MaskedIds(np.array(encoded.ids, np.uint32), mask=np.arange(length) == length - 1)
    if example.weight != 1:
        sample.weights = np.full(length, example.weight, np.float32)
    extras = replace(example.extras, token_types=encoded.token_types)
    return TokenizedExample(replace(example, extras=extras), [sample])


def _shortened(text: str) -> str:
    if len(text) <= _KEPT_CHARACTERS:
        return text
    half = _KEPT_CHARACTERS // 2
    return f"{text[:half]} […] {text[-half:]}"
