"""Makes `treadle predict` and `treadle eval` give a classifier the input that it was trained on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from treadle.data.formats.columns import listed
from treadle.data.options import DataOptions
from treadle.data.readers.rows import plain_name
from treadle.errors import InputError
from treadle.model.loading.source import ModelSource


def text_column(source: ModelSource) -> str:
    """Return the name of the column into which a bare text goes, so that this model reads it."""
    if source.labels and source.labels.input:
        return source.labels.input.columns[-1]
    return "text"


@contextmanager
def reading_as_trained(options: DataOptions, source: ModelSource) -> Iterator[DataOptions]:
    """Yield the options with what the model records in place of the unset ones. Explain a column that is missing."""
    trained = source.labels.input if source.labels else None
    if trained is None:
        yield options
        return
    options = _with_columns(options, trained.columns)
    if options.system is None:
        options = replace(options, system=trained.system)
    if options.max_length is None:
        options = replace(options, max_length=trained.max_length)
    try:
        yield options
    except InputError as error:
        if not any(f"none is called {name!r}" in str(error) for name in trained.columns):
            raise
        names = listed([repr(name) for name in trained.columns])
        raise InputError(f"The classifier was trained on the text in {names}. {error}") from None


def _with_columns(options: DataOptions, columns: list[str]) -> DataOptions:
    """Return the options with a recorded column for each part of the input that no flag names."""
    *context, last = columns
    if not (options.prompt_field or options.response_field):
        options = replace(options, text_field=options.text_field or last)
    elif context:
        prompt = context.pop()
        options = replace(
            options, prompt_field=options.prompt_field or prompt, response_field=options.response_field or last
        )
    if options.context_names:
        return options
    taken = options.ignored_names.union(map(plain_name, options.named_columns))
    return replace(options, context_field=[name for name in context if name not in taken])
