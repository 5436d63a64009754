"""Reads a row into a classifier's input and its label."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from treadle.data.findings import Findings
from treadle.data.formats.cells import as_string, is_empty, plain_value
from treadle.data.formats.columns import CONVERSATION, RowShape, listed
from treadle.data.formats.fields import WEIGHTS, refuse_implausible_weight, row_weight
from treadle.data.formats.items import Chat, ItemBuilder
from treadle.data.formats.labelled.columns import CHATS, LabelledColumns, LabelledShape
from treadle.data.formats.labelled.label_cells import Label, label_name, read_label, read_marked_labels
from treadle.data.formats.messages import is_messages_as_text
from treadle.data.formats.parts import MEDIA
from treadle.data.formats.reading import MessageRules
from treadle.data.formats.schema import SchemaFinder
from treadle.data.formats.template import Template
from treadle.data.formats.template_keys import TemplateKeys
from treadle.data.formats.unread import is_running_text
from treadle.data.options import DataOptions
from treadle.data.readers.rows import FEW_ROWS, BadRow, Refusal, Row, plain_name

_Columns = Mapping[str, object]  # a row's cells by their plain names


@dataclass(frozen=True)
class LabelledRow:
    """What a classifier reads of a row."""

    content: list[str] | Chat  # a text, a pair of texts, or a conversation
    label: Label | None  # None where labels are predicted
    weight: float  # the row's weight in the loss
    notes: list[str]  # what the user should know, in words that follow "3 rows"


class LabelledReader:
    """Reads the rows of one source. All must have their texts and their labels in the same columns."""

    def __init__(self, options: DataOptions, findings: Findings, *, has_labels: bool, template: Template) -> None:
        self._options = options
        self._findings = findings
        self._has_labels = has_labels
        self._weight_column = plain_name(options.weight_field) if options.weight_field else None
        self._message_rules = MessageRules(ignored=options.ignored_names, template_reads=TemplateKeys(template).reads)
        self._schemas = SchemaFinder("labelled", options, numbers=(), mixes_documents=False, earlier_rules=False)
        self._recognise = lru_cache(256)(self._keys_and_shape)
        self._first_shape: LabelledShape | None = None

    def read(self, row: Row) -> LabelledRow:
        """Return the row's input and its label, or raise `BadRow`."""
        cells = self._schemas.cells_of(row)
        keys, shape = self._recognise(tuple(cells))
        columns = {name: plain_value(cells[key], row.columnar) for name, key in keys.items()}
        notes: list[str] = []

        read_columns = [*shape.texts, *shape.labels]
        is_chat = any(_holds_messages(name, columns[name]) for name in shape.texts)
        content: list[str] | Chat
        if is_chat:
            chat_shape = _chat_shape(shape, columns)
            read_columns += chat_shape.columns()
            content = self._read_chat(chat_shape, columns, notes)
        else:
            content = _read_texts(shape, columns, notes)

        label = None
        weight = 1.0
        if self._has_labels:
            label = self._read_label(row, shape, keys, columns)
            weight = self._read_weight(columns, notes, read_columns=read_columns)
        unused = [name for name in columns if name not in (*read_columns, *WEIGHTS, self._weight_column)]
        notes += self._refusals_of_unused(unused, columns)
        self._count_shape(shape, is_chat=is_chat, unused=unused)
        return LabelledRow(content=content, label=label, weight=weight, notes=notes)

    def _keys_and_shape(self, row_keys: tuple[object, ...]) -> tuple[dict[str, object], LabelledShape]:
        """Return the row's own key for each plain name, and the columns to read."""
        names = [plain_name(key) for key in row_keys]
        ignored = self._options.ignored_names
        keys = {name: key for name, key in zip(names, row_keys, strict=True) if name not in ignored}
        shape = LabelledColumns(keys, self._options).shape(has_labels=self._has_labels)
        for name in (*shape.texts, *shape.labels):
            if names.count(name) > 1:
                raise BadRow(f"two columns are named {name!r}")
        # Otherwise a row that lacks its label could have any other column taken for it.
        self._first_shape = self._first_shape or shape
        if shape != self._first_shape:
            raise BadRow(f"the row has {shape.describe()}, and the rows before it {self._first_shape.describe()}")
        self._findings.text_columns = list(shape.texts)
        return keys, shape

    def _read_chat(self, shape: RowShape, columns: _Columns, notes: list[str]) -> Chat:
        builder = ItemBuilder(
            shape,
            dict(columns),
            kind="chat",
            options=self._options,
            images=None,
            notes=notes,
            rules=self._message_rules,
            has_rewards=False,
        )
        [item] = builder.build()
        if not isinstance(item, Chat):
            raise BadRow("the row has token ids, and a classifier reads text")
        return item

    def _read_label(self, row: Row, shape: LabelledShape, keys: Mapping[str, object], columns: _Columns) -> Label:
        if len(shape.labels) > 1:
            marks = {label_name(str(keys[name])): columns[name] for name in shape.labels}
            self._findings.declared_labels = list(marks)
            return read_marked_labels(marks)
        [column] = shape.labels
        class_names = row.class_names.get(str(keys[column]))
        if class_names and not self._findings.declared_labels:
            self._findings.declared_labels = [label_name(name) for name in class_names]
        return read_label(columns[column], column, separator=self._options.label_separator, class_names=class_names)

    def _read_weight(self, columns: _Columns, notes: list[str], *, read_columns: list[str]) -> float:
        fields = {name: cell for name, cell in columns.items() if name not in read_columns and not is_empty(cell)}
        if self._weight_column != "weight":
            refuse_implausible_weight(fields, notes)
        return row_weight(fields, named=self._weight_column, may_leave_out=True, notes=notes)

    def _refusals_of_unused(self, unused: list[str], columns: _Columns) -> list[Refusal]:
        """Return a refusal for each unused column that looks like a part of the input."""
        # A user who has named the text's column has seen the others.
        if self._options.text_field or self._options.prompt_field:
            return []
        refusals = []
        for name in unused:
            cell = columns[name]
            if name in MEDIA and not is_empty(cell):
                what = f"have a column {name!r}, and a classifier reads only text"
                refusals.append(Refusal(what, key=name, of_column=True))
            elif isinstance(cell, str) and is_running_text(cell):
                what = f"have text in {name!r}, which the model would not see"
                remedy = f"To read it as the first text of a pair, pass --data.context_field {name}."
                refusals.append(Refusal(what, remedy=remedy, key=name, of_column=True, tolerated_share=FEW_ROWS))
        return refusals

    def _count_shape(self, shape: LabelledShape, *, is_chat: bool, unused: list[str]) -> None:
        description = shape.describe(is_chat=is_chat)
        if unused:
            description += f"; unused: {listed(sorted(name[:40] for name in unused))}"
        self._findings.shapes[description] = self._findings.shapes.get(description, 0) + 1


def _holds_messages(name: str, cell: object) -> bool:
    if isinstance(cell, str):
        return name in CONVERSATION or is_messages_as_text(cell)
    return isinstance(cell, list | dict)


def _chat_shape(shape: LabelledShape, columns: _Columns) -> RowShape:
    """Return the shape of a whole conversation, or of a prompt and its reply, as fine-tuning reads them."""
    if len(shape.texts) > 2:
        raise BadRow(f"a conversation cannot be put together from all of {listed(list(shape.texts))}")
    system = "system" if "system" in columns else None
    tools = "tools" if "tools" in columns else None
    if len(shape.texts) == 1:
        return RowShape(CHATS, whole=shape.texts[0], system=system, tools=tools)
    prompt, response = shape.texts
    return RowShape(CHATS, prompt=prompt, response=response, system=system, tools=tools)


def _read_texts(shape: LabelledShape, columns: _Columns, notes: list[str]) -> list[str]:
    """Return the row's text, or its pair of texts. One of a pair may be empty."""
    texts = []
    for name in shape.texts:
        cell = columns[name]
        texts.append("" if cell is None else as_string(cell, repr(name)))
    if not any(text.strip() for text in texts):
        raise BadRow(f"the text in {listed([repr(name) for name in shape.texts])} is empty")
    *first_parts, last = texts
    if not first_parts:
        return [last]
    first = "\n\n".join(part for part in first_parts if part)
    if not (first.strip() and last.strip()):
        notes.append("have only one of their two texts")
    if not last:  # A tokenizer takes an empty second text as none.
        return [first]
    return [first, last]
