"""Finds the data's special tokens that the model may never have learned, so that LoRA trains their embeddings too."""

import logging
from dataclasses import replace

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.data.corpus import Corpus
from treadle.model.loading.source import ModelSource
from treadle.model.loading.tokenizer_choice import own_tokenizer
from treadle.model.loading.vocabulary import trained_rows
from treadle.tasks.options import LanguageOptions

logger = logging.getLogger(__name__)

_TOKENS_SEARCHED = 1 << 24  # Only this many tokens are read from the start of each data source.
_TOKENS_SHOWN = 8


def with_special_tokens(
    source: ModelSource, options: LanguageOptions, tokenizer: PreTrainedTokenizerBase, corpus: Corpus
) -> ModelSource:
    """Return the source with a note of the special tokens in the training data, which `build_model` reads."""
    if not options.lora.rank:  # Without LoRA, every embedding trains anyway.
        return source
    if corpus.kind == "prompt":  # RL cannot teach a token that the model never samples.
        return source
    used = _added_tokens_in(corpus, tokenizer)
    new = set(source.tokens.new)
    if options.tokenizer or options.data.template:
        new |= _new_chat_tokens(used, source, tokenizer)
    tokens = replace(source.tokens, new=tuple(sorted(new)), used=tuple(sorted(used - new)))
    return replace(source, tokens=tokens)


def _added_tokens_in(corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the ids of the tokenizer's added tokens that occur in the training data."""
    added_ids = list(tokenizer.added_tokens_decoder)
    used: set[int] = set()
    for data_source in corpus.train:
        found = np.intersect1d(data_source.table.tokens[:_TOKENS_SEARCHED], added_ids)
        used.update(int(token) for token in found)
    document_end = corpus.trained_document_end
    if document_end is not None and document_end in added_ids:
        used.add(document_end)
    return used


def _new_chat_tokens(used: set[int], source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """If the run gives a base model its first chat template, return the `used` special tokens that are new to it."""
    original = own_tokenizer(source)
    if original is None or original.chat_template or not tokenizer.chat_template:
        return set()
    added_tokens = tokenizer.added_tokens_decoder
    special = {token for token in used if added_tokens[token].special}
    return special - {original.bos_token_id, original.eos_token_id}


def announce_trained_rows(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Tell the user which tokens have embedding rows that train beside the LoRA adapters, if any have."""
    ids = trained_rows(model)
    if not ids:
        return
    listed = ", ".join(tokenizer.convert_ids_to_tokens(ids[:_TOKENS_SHOWN]))
    if len(ids) > _TOKENS_SHOWN:
        listed += f" and {len(ids) - _TOKENS_SHOWN} more"
    logger.info(
        "The model has not learned the tokens %s, so their embedding rows train too, and go into the adapter.", listed
    )
