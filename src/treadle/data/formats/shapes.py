"""Reads a row into a record of its text, token ids or conversations."""

import math
from dataclasses import dataclass, field
from typing import Any

from treadle.data.findings import Findings
from treadle.data.formats.cells import as_number, is_empty, plain_value
from treadle.data.formats.columns import RESPONSE
from treadle.data.formats.fields import apply_message_masks, refuse_implausible_weight, refuse_unhonoured, row_weight
from treadle.data.formats.items import Chat, Item, ItemBuilder, Text
from treadle.data.formats.labels import check_labels, has_verdict, is_good, leave_out_as_before, read_kto_label
from treadle.data.formats.parts import MEDIA, UnusableMedia, unreadable
from treadle.data.formats.reading import MessageRules, Reading
from treadle.data.formats.repeated_prompts import RepeatedPrompts
from treadle.data.formats.reward_columns import reward_columns
from treadle.data.formats.schema import Cells, Schema, SchemaFinder
from treadle.data.formats.template import Template
from treadle.data.formats.template_keys import TemplateKeys
from treadle.data.images.rows import AddImage, RowImages
from treadle.data.options import DataOptions
from treadle.data.readers.rows import (
    BadRow,
    LeftOut,
    Refusal,
    Row,
)

_Columns = dict[str, object]  # a row's cells by their plain names


@dataclass
class Record:
    """A row's content: one item, or the chosen and the rejected."""

    items: list[Item]
    fields: dict[str, Any]  # the row's cells among `FIELDS`, by their plain names
    notes: list[str]  # what the user should know, in words that follow "3 rows"
    columns: dict[str, Any] = field(default_factory=dict)  # what the reward functions get, or the loss
    weight: float = 1.0  # the row's weight in the loss
    is_cut_off: bool = False  # whether the reply was sampled, and reached the token limit before it had ended


class RowReader:
    """Reads rows for one kind of corpus. Each row is judged by its own columns, so a file may mix shapes."""

    def __init__(
        self,
        kind: str,
        options: DataOptions,
        findings: Findings,
        *,
        numbers: tuple[str, ...],
        needs_verdict: bool,
        has_rewards: bool,
        mixes_documents: bool,
        template: Template,
        earlier_rules: bool,
    ) -> None:
        """`numbers` are the columns that the loss reads. They are passed on, and not judged as other columns are."""
        self.kind = kind
        self.options = options
        self.findings = findings
        self._needs_verdict = needs_verdict
        self._has_rewards = has_rewards
        self._repeated_prompts = RepeatedPrompts()
        self._earlier_rules = earlier_rules
        self._message_rules = MessageRules(
            ignored=options.ignored_names, template_reads=TemplateKeys(template).reads, earlier_rules=earlier_rules
        )
        self._schemas = SchemaFinder(
            kind, options, numbers=numbers, mixes_documents=mixes_documents, earlier_rules=earlier_rules
        )

    def read(self, row: Row, add_image: AddImage | None = None) -> Record:
        """Return a row's record. `add_image` is given if the model takes images."""
        cells = self._schemas.cells_of(row)
        schema = self._schemas.schema_of(cells)
        shape = schema.shape
        self.findings.shapes[schema.description] = self.findings.shapes.get(schema.description, 0) + 1
        columns = {name: cells[key] for name, key in schema.keys.items()}
        notes: list[str] = []
        images = None
        if add_image:
            reading = Reading(notes, self._message_rules)
            images = RowImages(add_image, reading, has_image_root=bool(self.options.image_root))
        marks_by_column = self._read_media(columns, images)

        fields = {name: columns[name] for name in schema.field_names if not is_empty(columns[name])}
        self._check_wanted(columns, fields, schema, notes)
        weight = self._read_weight(fields, notes)
        needed = [*shape.columns(), *shape.other_prompts]
        if shape.options:  # the answer decides their labels, even where only the prompt is read
            needed.extend(name for name in RESPONSE if name in columns)
        content = {name: plain_value(columns[name], row.columnar) for name in needed}
        builder = ItemBuilder(
            shape,
            content,
            kind=self.kind,
            options=self.options,
            images=images,
            notes=notes,
            rules=self._message_rules,
            has_rewards=self._has_rewards,
        )
        items = builder.build()
        if schema.possible_inputs and not self._has_rewards:  # an environment may well vary a task under one prompt
            self._check_repeated_prompt(items[0], columns, schema, notes)
        if self.kind == "prompt":  # the other columns belong to the reward functions
            for_rewards = reward_columns(cells, schema, marks_by_column)
            return Record(items, fields=fields, notes=notes, columns=for_rewards, weight=weight)

        refuse_unhonoured(fields, notes)
        if schema.unread.names:
            notes.extend(schema.unread.refusals(columns, _texts_of(items), has_images=any(marks_by_column.values())))
        for item in items:
            if isinstance(item, Chat):
                item.messages = apply_message_masks(item.messages, fields, notes)
            else:
                apply_message_masks([], fields, notes)  # this refuses a mask, which is of no use without messages
        if self._has_rewards:  # the row is held out, and --eval.reward scores a reply to its prompt
            return Record(items, fields=fields, notes=notes, columns=reward_columns(cells, schema, marks_by_column))
        numbers = self._read_numbers(cells, schema, notes)
        is_cut_off = shape.has_sampled_reply and bool(as_number(columns.get("truncated")))
        return Record(items, fields=fields, notes=notes, columns=numbers, weight=weight, is_cut_off=is_cut_off)

    def _check_repeated_prompt(self, item: Item, columns: _Columns, schema: Schema, notes: list[str]) -> None:
        if has_verdict(columns):  # as in KTO's data, which has several replies to one prompt
            return
        texts = _texts_of([item])
        reply = None
        if self.kind != "prompt":
            reply = "".join(texts[-1:])
            texts = texts[:-1]
        cells = {name: columns[name] for name in schema.possible_inputs}
        notes.extend(self._repeated_prompts.refusals(prompt=tuple(texts), reply=reply, cells=cells))

    def _check_wanted(self, columns: _Columns, fields: _Columns, schema: Schema, notes: list[str]) -> None:
        """Raise `LeftOut` for a row that the data marks as unwanted, and add a refusal where it may do so."""
        label = self._schemas.label_column
        if label and label not in schema.number_columns.values() and not is_good(label, columns[label]):
            raise LeftOut(f"are marked as bad examples in {label!r}")
        if self._earlier_rules:
            if self.kind == "chat":
                leave_out_as_before(fields, schema.shape)
        elif self.kind in ("chat", "pair"):
            check_labels(fields, schema.shape, kind=self.kind, notes=notes)
        if schema.shape.is_sampled and schema.shape.response == "text":
            _refuse_several_turns(columns, notes)

    def _read_weight(self, fields: _Columns, notes: list[str]) -> float:
        named = self._schemas.weight_column
        if named != "weight" and not self._earlier_rules:
            refuse_implausible_weight(fields, notes)
        if (
            self.kind == "prompt" and not named
        ):  # a `weight` that is no weight is for the reward functions, like any other column
            return row_weight(fields, named=None, may_leave_out=False, notes=[])
        keeps_every_document = self.kind == "text" and self._earlier_rules
        may_leave_out = self.kind != "prompt" and not keeps_every_document
        return row_weight(fields, named=named, may_leave_out=may_leave_out, notes=notes)

    def _read_numbers(self, cells: Cells, schema: Schema, notes: list[str]) -> dict[str, float]:
        """Return the numbers that the loss reads."""
        numbers = {}
        for name, column in schema.number_columns.items():
            cell = cells[schema.all_keys[column]]
            is_verdict = name == "label" and self._needs_verdict
            if is_verdict and self._schemas.label_column:
                numbers[name] = float(is_good(column, cell))
            elif is_verdict:
                numbers[name] = read_kto_label(column, cell, notes)
            else:
                numbers[name] = _read_number(name, cell)
        return numbers

    def _read_media(self, columns: _Columns, images: RowImages | None) -> dict[str, list[str]]:
        """Return the marks of the images in each image column. Refuse a row with media that the model cannot take."""
        marks = {}
        for name in dict.fromkeys([*self._schemas.image_columns, *MEDIA]):
            if is_empty(columns.get(name)):
                continue
            if name in self._schemas.image_columns and images:
                marks[name] = images.read_column(columns[name])
            elif not self._passes_over_media():
                medium = "image" if name in self._schemas.image_columns else name
                raise UnusableMedia(f"{unreadable(medium)} (to train without, pass --data.ignore_columns {name})")
        return marks

    def _passes_over_media(self) -> bool:
        """Return whether a row is used without any media that the model cannot take."""
        if self.kind == "text":
            return True
        text_is_named = bool(self.options.prompt_field or self.options.text_field)
        return text_is_named and self._earlier_rules


def _texts_of(items: list[Item]) -> list[str]:
    """Return every text of a row's items, in which the first item's question and reply come last."""
    texts = []
    for item in reversed(items):
        if isinstance(item, Text):
            texts.append(item.text)
        elif isinstance(item, Chat):
            for message in item.messages:
                if message.get("reasoning_content"):
                    texts.insert(0, message["reasoning_content"])
                texts.append(message["content"])
    return texts


def _refuse_several_turns(columns: _Columns, notes: list[str]) -> None:
    """Refuse the `text` of a rollout that had several turns."""
    turns = plain_value(columns.get("turns"))
    if isinstance(turns, list) and len(turns) > 1:
        what = "are rollouts of several turns, whose `text` lacks what the tools or the environment said"
        remedy = "To train on all the turns, pass --data.response_field turns."
        notes.append(Refusal(what, remedy=remedy, key="turns", of_column=True))


def _read_number(name: str, cell: object) -> float:
    number = as_number(cell)
    if number is None or not math.isfinite(number):
        raise BadRow(f"{name!r} is {repr(cell)[:40]}, and not a number, true or false")
    return number
