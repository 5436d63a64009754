"""Chooses a run's tokenizer, which is the model's own unless `--tokenizer` names another, and fits the model to it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from transformers import PreTrainedTokenizerBase

from treadle import notices
from treadle.errors import InputError, require
from treadle.model.loading.from_scratch import deferred_random
from treadle.model.loading.source import ModelSource
from treadle.model.loading.stock import build_random
from treadle.model.loading.tokenizer import add_tokens, keeps_vocabulary, load_tokenizer
from treadle.model.shape import shape_of


def with_tokenizer(
    source: ModelSource,
    given: str | PreTrainedTokenizerBase | None,
    *,
    from_scratch: bool,
    needs_same_ids: bool = False,
) -> tuple[ModelSource, PreTrainedTokenizerBase]:
    """Return the source, fitted to the run's tokenizer, and that tokenizer. It is the model's unless one is `given`.

    With `needs_same_ids`, a tokenizer that gives text other ids than the model's own is refused.
    """
    if given is None:
        return source, source.tokenizer()
    if isinstance(given, str):
        name = given
        tokenizer = load_tokenizer(given, revision=None)
    else:
        kind = type(given).__name__
        is_tokenizer = hasattr(given, "apply_chat_template") and hasattr(given, "get_vocab")
        require(is_tokenizer, f"A {kind} is no transformers tokenizer.")
        name = f"<{kind} from Python>"
        tokenizer = copy.deepcopy(given)
    if not from_scratch:
        _check_vocabulary(source, tokenizer, name, needs_same_ids=needs_same_ids)
    return fitted_to(source, tokenizer, from_scratch=from_scratch), tokenizer


def with_new_tokens(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str], *, from_scratch: bool
) -> ModelSource:
    """Add the tokens to the tokenizer, and return the source of a model that has rows for them and knows them as new.

    Many models have more rows than tokens. A new token then takes one of those rows, and the model does not grow.
    """
    ids = add_tokens(tokenizer, tokens)
    if not ids:
        return source
    source = fitted_to(source, tokenizer, from_scratch=from_scratch)
    return replace(source, tokens=replace(source.tokens, new=tuple(ids)))


def fitted_to(source: ModelSource, tokenizer: PreTrainedTokenizerBase, *, from_scratch: bool) -> ModelSource:
    """Return the source of a model that has a row for each of the tokenizer's tokens.

    A model with random weights takes its whole vocabulary from the tokenizer. A trained one gains the rows it lacks.
    """
    config = copy.deepcopy(source.config)
    text_config = config.get_text_config()
    if not from_scratch:
        text_config.vocab_size = max(shape_of(config).vocabulary, len(tokenizer))
        return replace(source, config=config, tokens=replace(source.tokens, vocabulary=len(tokenizer)))
    text_config.vocab_size = len(tokenizer)
    text_config.bos_token_id = tokenizer.bos_token_id
    text_config.eos_token_id = tokenizer.eos_token_id
    text_config.pad_token_id = None
    load = partial(build_random, config, towers=source.towers)
    return replace(source, config=config, load=load, deferred=partial(deferred_random, partial(load, None)))


def own_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase | None:
    """Return the model's own tokenizer, or None if it has none."""
    try:
        return source.tokenizer()
    except InputError:
        return None


def _check_vocabulary(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase, name: str, *, needs_same_ids: bool
) -> None:
    """Refuse a tokenizer that gives text other ids than the model's own does, or only warn if the run may learn them.

    A tokenizer that only adds tokens to the model's own is fine.
    """
    own = own_tokenizer(source)
    size = shape_of(source.config).vocabulary
    too_large = f"--tokenizer {name} has {len(tokenizer)} tokens, and the model only {size}."
    if own is None:
        require(len(tokenizer) <= size, too_large)
    elif not keeps_vocabulary(tokenizer, own):
        advice = f"To take only its chat template and end token, pass --data.template {name} instead."
        require(len(tokenizer) <= size, f"{too_large} {advice}")
        problem = f"--tokenizer {name} gives text other ids than the model was trained on. {advice}"
        require(not needs_same_ids, f"{problem} To teach the model the new ids, run `treadle pretrain` with it first.")
        notices.warn("other vocabulary", problem)
