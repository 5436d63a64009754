"""Recognises what each of a row's columns is for. That is done once for all rows that have the same columns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from treadle.data.formats.api_logs import as_conversation
from treadle.data.formats.cells import is_empty, nested
from treadle.data.formats.columns import KNOWN, TEXT, Columns, RowShape, UnknownShape, listed
from treadle.data.formats.context import is_reference
from treadle.data.formats.fields import FIELDS, WEIGHTS
from treadle.data.formats.generated_rows import READ_COLUMNS, is_generated
from treadle.data.formats.items import is_token_ids
from treadle.data.formats.unread import UnreadColumns, may_name_the_input
from treadle.data.images.rows import IMAGE_COLUMNS
from treadle.data.options import DataOptions
from treadle.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BadRow,
    Row,
    check_nesting,
    plain_name,
)

Cells = dict[Any, object]  # a row's cells by its own keys, which need not be strings


@dataclass(frozen=True)
class Schema:
    """What has been recognised of all rows that have the same columns."""

    shape: RowShape
    all_keys: dict[str, object]  # the row's own key for each plain name
    keys: dict[str, object]  # the same, without the columns in --data.ignore_columns
    number_columns: dict[str, str]  # the column of each number that the loss reads
    field_names: list[str]  # the columns among `FIELDS` that nothing else reads
    unread: UnreadColumns
    possible_inputs: list[str]  # the unused columns that could hold what the task is about
    description: str  # the shape and its columns, as they are reported to the user


class SchemaFinder:
    """Finds the schemas of the rows of one kind of corpus."""

    def __init__(
        self, kind: str, options: DataOptions, *, numbers: tuple[str, ...], mixes_documents: bool, earlier_rules: bool
    ) -> None:
        """`numbers` are the columns that the loss reads. With `mixes_documents`, there may be documents among chats."""
        self._mixes_documents = mixes_documents
        self._kind = kind
        self._options = options
        self._numbers = numbers
        self._earlier_rules = earlier_rules
        self.label_column = plain_name(options.label_field) if options.label_field else None
        self.weight_column = plain_name(options.weight_field) if options.weight_field else None
        names_the_texts = options.text_field or options.prompt_field or options.response_field
        self._reads_logs = kind in ("chat", "prompt") and not names_the_texts and not earlier_rules
        self.image_columns = [plain_name(options.image_field)] if options.image_field else list(IMAGE_COLUMNS)
        self._nested_paths = [name for name in options.named_columns if "." in name]
        self._cached_schema = lru_cache(256)(self._recognise)

    def cells_of(self, row: Row) -> Cells:
        """Return the row's cells, with the nested values that are read as columns of their own."""
        cells = _as_dict(row)
        request = cells.get("input")
        if isinstance(request, dict) and "messages" in request:  # as in OpenAI's preference pairs
            others = {key: cell for key, cell in cells.items() if key != "input"}
            cells = request | others
        for path in self._nested_paths:
            if path not in cells:
                cell = nested(cells, path)
                if cell is not None:
                    cells = {**cells, path: cell}
        if self._reads_logs:
            return as_conversation(cells, ignored=self._options.ignored_names)
        return cells

    def schema_of(self, cells: Cells) -> Schema:
        """Recognise a row by all its columns, or else by those that are not empty.

        Merged tables have the columns of every shape, and those that do not apply to a row are empty.
        """
        keys = tuple(cells)
        try:
            schema = self._cached_schema(keys, ())
            if _is_filled(schema, cells):
                return self._without_references(schema, cells, empty_keys=())
        except UnknownShape:
            pass
        empty_keys = tuple(key for key in keys if is_empty(cells[key]))
        try:
            schema = self._cached_schema(keys, empty_keys)
        except UnknownShape:
            return self._cached_schema(keys, ())
        return self._without_references(schema, cells, empty_keys=empty_keys)

    def _without_references(self, schema: Schema, cells: Cells, *, empty_keys: tuple[object, ...]) -> Schema:
        """Return the schema in which a passage's column is unused if it only names a file, as with `faq.pdf`."""
        references = []
        for name in schema.shape.passages:
            key = schema.keys[name]
            if is_reference(name, cells[key]) and name not in self._options.context_names:
                references.append(key)
        if not references:
            return schema
        return self._cached_schema(tuple(cells), (*empty_keys, *references))

    def _recognise(self, row_keys: tuple[object, ...], empty_keys: tuple[object, ...]) -> Schema:
        all_keys = {plain_name(key): key for key in row_keys}
        keys = {name: key for name, key in all_keys.items() if name not in self._options.ignored_names}
        if is_generated(all_keys):
            readable = READ_COLUMNS.union(map(plain_name, self._options.named_columns))
            keys = {name: key for name, key in keys.items() if name in readable}
        # A column that the user named as an addition to the row may be empty.
        additions = [*self._options.context_names, *self.image_columns]
        names = [name for name, key in keys.items() if key not in empty_keys or name in additions]
        options = self._options_for(names)
        shape = Columns(names, options, earlier_rules=self._earlier_rules).shape(self._kind)
        all_names = [plain_name(key) for key in row_keys]
        for name in shape.columns():
            if all_names.count(name) > 1:
                raise BadRow(f"two columns are named {name!r}")

        number_columns = {name: self._number_column(name, all_keys) for name in self._numbers}
        read = {*shape.columns(), *number_columns.values(), self.label_column}
        field_names = [name for name in keys if name in FIELDS | {self.weight_column} and name not in read]
        weights = [name for name in field_names if name in (*WEIGHTS, self.weight_column)]
        read.update(weights)
        if self._kind != "text":
            read.update(field_names, self.image_columns)
        unused = [name for name in keys if name not in read]
        ignored = [name for name in all_keys if name not in keys]
        return Schema(
            shape=shape,
            all_keys=all_keys,
            keys=keys,
            number_columns=number_columns,
            field_names=field_names,
            unread=UnreadColumns(self._columns_to_judge(unused, shape), shape, options),
            possible_inputs=self._possible_inputs(unused, shape),
            description=self._describe(shape, weights=weights, unused=unused + ignored),
        )

    def _options_for(self, names: list[str]) -> DataOptions:
        """Return the options for a row with these columns. The flags that name a chat's parts pass a document by."""
        options = self._options
        parts_of_chat = [options.prompt_field, options.response_field, *options.context_names]
        named = {plain_name(name) for name in parts_of_chat if name}
        if not self._mixes_documents or not named:
            return options
        known = KNOWN.intersection(names)
        is_document = bool(known) and known.issubset(TEXT) and named.isdisjoint(names)
        if not is_document:
            return options
        return replace(options, prompt_field=None, response_field=None, context_field=[])

    def _possible_inputs(self, unused: list[str], shape: RowShape) -> list[str]:
        # Sampled replies, and those that a loss judges one by one, share their prompt on purpose.
        if shape.is_sampled or self._numbers or self.label_column:
            return []
        if shape.is_plain_text or shape.is_token_ids or self._earlier_rules:
            return []
        return [name for name in unused if may_name_the_input(name)]

    def _columns_to_judge(self, unused: list[str], shape: RowShape) -> list[str]:
        """Return the unused columns that could be a part of a prompt or of a reply."""
        # A document, or a row of token ids, is whole as it stands.
        if self._kind in ("text", "prompt") or shape.is_token_ids or self._earlier_rules:
            return []
        outer_columns = [plain_name(path.partition(".")[0]) for path in self._nested_paths]
        names = [name for name in unused if name not in outer_columns]
        if shape.whole and shape.response:  # this reply is read only where the conversation lacks one
            names.append(shape.response)
        return names

    def _number_column(self, name: str, all_keys: dict[str, object]) -> str:
        """Return the plain name of the column that holds a number which the loss reads."""
        if name == "label" and self.label_column:
            return self.label_column
        column = plain_name(name)
        if column in all_keys:
            return column
        if name == "label" and "kto_tag" in all_keys:  # as LLaMA-Factory calls it
            return "kto_tag"
        problem = f"the row has no column {name!r}, which the loss reads"
        if name == "label":
            raise BadRow(problem, "Name its column with --data.label_field.")
        raise BadRow(problem)

    def _describe(self, shape: RowShape, *, weights: list[str], unused: list[str]) -> str:
        """Return the words that tell the user which of a row's columns are read, and which are not."""
        description = f"{shape.name} ({', '.join(shape.columns())})"
        if shape.rejected and self._kind == "chat":
            description += ", of which the chosen reply is used"
        if weights:
            description += f"; loss weight: {listed(weights)}"
        if unused and self._kind != "prompt":  # in RL, the reward functions get every other column
            description += f"; unused: {listed(sorted(name[:40] for name in unused))}"
        return description


def _as_dict(row: Row) -> Cells:
    """Return a row as a dict, in which a bare text or list has its usual column. Refuse a row that is too large."""
    value = row.value
    cells: Cells
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, dict):
        cells = value
    elif isinstance(value, str):
        cells = {"text": value}
    elif is_token_ids(value):
        cells = {"input_ids": value}
    elif isinstance(value, list):
        cells = {"messages": value}
    elif isinstance(value, Mapping):
        cells = dict(value)
    else:
        raise BadRow(f"the row is {repr(value)[:60]}, not an object")
    check_nesting(cells)
    for cell in cells.values():
        if isinstance(cell, str) and len(cell) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
    return cells


def _is_filled(schema: Schema, cells: Cells) -> bool:
    """Return whether a row has content in the columns of this shape."""
    shape = schema.shape
    if shape.rejected:
        return True
    if shape.response == "turns" and is_empty(cells[schema.keys["turns"]]):  # a sampled reply that calls no tool
        return False
    main_cell = cells[schema.keys[shape.whole or shape.prompt or ""]]
    if not is_empty(main_cell):
        return True
    # An empty prompt beside its reply is still that shape, whatever else the row has.
    if shape.prompt and shape.response and main_cell == "":
        return not is_empty(cells[schema.keys[shape.response]])
    return False
