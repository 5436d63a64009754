"""Tokenizes each source only once, into a folder of the token cache that is named after all that decides its tokens."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import Progress

from treadle.data.findings import Findings
from treadle.data.images.store import KnownImage, stamp_of
from treadle.data.readers.files import DataFile, format_of
from treadle.data.readers.sources import Shard, describe
from treadle.data.tokenized.cache_files import DamagedEntry, complete_entry, evict, file_digest, open_entry
from treadle.data.tokenized.examples import tokenize
from treadle.data.tokenized.labelled import LabelledPreprocessor
from treadle.data.tokenized.preprocessing import CLASSIFIER_KINDS, PreprocessConfig, Preprocessor
from treadle.data.tokenized.rendered_example import Extras, RenderedExample
from treadle.data.tokenized.table import COLUMNS, Table, TableSummary, is_json, write_table
from treadle.errors import InputError, require
from treadle.files import cache_folder
from treadle.flags import token_cache_key_of

logger = logging.getLogger(__name__)

_VERSION = 10  # raise it with any change to what a row becomes, or to how it is stored
_QUIET_WAIT_SECONDS = 5  # a longer wait for another process is explained to the user
_PROGRESS_SECONDS = 0.1  # between updates of the progress bar


def cached_table(shards: list[Shard], config: PreprocessConfig) -> Table:
    """Return the source's table from the cache, and first build it there if no run has done so."""
    root = cache_folder()
    if config.options.cache:
        root = Path(config.options.cache).expanduser()
    try:
        folder = root / "tokens" / _cache_key(shards, config, root)
        table = None
        with suppress(DamagedEntry):  # `_load_or_build` reports the damage, if it is still there under the lock
            table = _load(folder, shards, config)
        if table is None:
            table = _load_or_build(folder, shards, config)
            evict(root, max_bytes=config.options.cache_gb * 1e9)
    except OSError as error:
        raise InputError(f"The token cache in {root} cannot be used: {error}. Move it with --data.cache.") from None
    return _with_uncached_parts(table, shards, config)


def _with_uncached_parts(table: Table, shards: list[Shard], config: PreprocessConfig) -> Table:
    """Make the table's images known to the image store, and read from the source what the cache does not hold.

    That is any image which stands in a row itself, and any column that JSON cannot hold. Only JSON is cached, so that
    loading a cache runs no code.
    """
    images = []
    for key, size, where, path in table.findings.images.values():
        images.append(KnownImage(key=key, size=tuple(size), where=where, path=path))
    if config.images:
        config.images.store.add_checked(images)
    has_embedded_images = any(not image.path for image in images)
    lacks_extras = config.kind == "prompt" and (np.diff(table.extras_bounds) == 0).any()
    if not (has_embedded_images or lacks_extras):
        return table
    python_extras: dict[int, Extras] = {}
    preprocessor = Preprocessor(config, Findings())
    for example in _render_rows(shards, preprocessor, Progress(disable=True)):  # this also stores the embedded images
        if example.extras and not is_json(example.extras.to_stored()):
            python_extras[example.id] = example.extras
    return replace(table, python_extras=python_extras)


def _cache_key(shards: list[Shard], config: PreprocessConfig, root: Path) -> str:
    """Return a digest of the source's content, and of every setting that decides its tokens."""
    is_chat = config.kind != "text"
    content = [_content_key(shard, root) for shard in shards]
    flags = token_cache_key_of(config.options, chat=is_chat)
    parts: list[object] = [_VERSION, config.kind, config.encoder.cache_key, content, flags, config.earlier_rules]
    parts += [config.document_end, config.document_window]
    if is_chat:
        renderer = config.renderer
        parts += [config.limit, renderer.template.texts, renderer.stop_tokens, renderer.tokenizer.special_tokens_map]
        parts += [config.columns, config.needs_verdict, config.has_rewards]
    if config.images:
        parts += config.images.cache_key_parts
        parts += [shard.folder for shard in shards]  # the paths of images are relative to these
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _content_key(shard: Shard, root: Path) -> object:
    if not isinstance(shard, DataFile):
        return shard.digest()
    file_format = format_of(shard.path)
    try:
        return [file_format, file_digest(shard.path, root)]
    except OSError as error:
        raise InputError(f"{shard.path} cannot be read: {error.strerror}. Fix that, or leave the file out.") from None


def _load_or_build(folder: Path, shards: list[Shard], config: PreprocessConfig) -> Table:
    """Load or build the entry under its lock, so that of several runs that start together only one builds it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        held = lock.acquire(timeout=_QUIET_WAIT_SECONDS)
    except Timeout:
        logger.info("Waiting for another process to tokenize %s.", describe(shards))
        held = lock.acquire()
    with held:
        table = None
        try:
            table = _load(folder, shards, config)
        except DamagedEntry as file_name:
            logger.warning("%s/%s is damaged, so %s is tokenized again.", folder, file_name, describe(shards))
        if table is None:
            _build(folder, shards, config)
            table = _load(folder, shards, config)
    if table is None:
        raise InputError(
            f"An image of {describe(shards)} changed while it was read. Start again once all are complete."
        )
    return table


def _load(folder: Path, shards: list[Shard], config: PreprocessConfig) -> Table | None:
    """Return the entry's table, or None if there is no entry or one of its image files has changed since."""
    entry = open_entry(folder)
    if entry is None:
        return None
    for path, stamp in entry.findings.image_files.items():
        if stamp_of(path) != stamp:
            return None
    _rename_shards(entry.findings, old_names=entry.shard_names, shards=shards)
    vocabulary_size = config.encoder.vocabulary_size
    return Table.from_buffers(entry.buffers, entry.summary, findings=entry.findings, vocabulary_size=vocabulary_size)


def _rename_shards(findings: Findings, *, old_names: list[str], shards: list[Shard]) -> None:
    """Make the warnings name today's files, since the same content may have been cached under other names."""
    for what, where in findings.first.items():
        for old_name, shard in zip(old_names, shards, strict=True):
            if where == old_name or where.startswith((f"{old_name},", f"{old_name} (")):
                findings.first[what] = shard.name + where.removeprefix(old_name)


def _build(folder: Path, shards: list[Shard], config: PreprocessConfig) -> None:
    """Tokenize the source into a new entry. The caller must hold the entry's lock."""
    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):  # under the lock, whatever is there is damaged or was left by a process that died
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    preprocessor_class = LabelledPreprocessor if config.kind in CLASSIFIER_KINDS else Preprocessor
    preprocessor = preprocessor_class(config, Findings())
    try:
        summary = _write_columns(partial, shards, preprocessor)
        for shard in shards:
            if isinstance(shard, DataFile):  # the key is that of the old content, so new tokens must not get it
                require(
                    not shard.changed(), f"{shard.name} changed while it was read. Start again once it is complete."
                )
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    complete_entry(folder, summary, findings=preprocessor.findings, shard_names=[shard.name for shard in shards])


def _write_columns(folder: Path, shards: list[Shard], preprocessor: Preprocessor) -> TableSummary:
    """Tokenize the source into one file for each column, and wait until the files are on the disk."""
    config = preprocessor.config
    console = Console(stderr=True)
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
        files = {column: stack.enter_context((folder / column).open("wb")) for column in COLUMNS}
        rendered = _render_rows(shards, preprocessor, progress)
        if isinstance(preprocessor, LabelledPreprocessor):
            examples = preprocessor.tokenize(rendered)
        else:
            examples = tokenize(rendered, preprocessor)
        summary = write_table(examples, files, kind=config.kind, vocabulary_size=config.encoder.vocabulary_size)
        preprocessor.screening.require_sound()
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    return summary


def _render_rows(shards: list[Shard], preprocessor: Preprocessor, progress: Progress) -> Iterator[RenderedExample]:
    """Yield the rendered examples of all shards, and keep the progress bar up to date."""
    task = progress.add_task("Tokenizing", total=sum(shard.size or 0 for shard in shards))
    finished_size = 0  # of the shards that have been read to their ends
    last_update = 0.0
    for shard in shards:
        for row in shard.rows(preprocessor.config.expected, header_names=preprocessor.header_names):
            row_id = preprocessor.findings.rows
            for example in preprocessor.render(row, row_id, shard.folder):
                yield example
                if time.monotonic() - last_update > _PROGRESS_SECONDS:
                    progress.update(task, completed=finished_size + shard.progress())
                    last_update = time.monotonic()
        finished_size += shard.size or 0
