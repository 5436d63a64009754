"""Says what flags need of a run's model and data in order to have an effect. tasks/needs.py has all other needs."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from treadle.data.corpus import Corpus
from treadle.data.formats.labelled.columns import has_chats
from treadle.data.readers.files import DataFile, format_of
from treadle.data.tokenized.preprocessing import PLAIN_TEXT
from treadle.model.loading.hub import locate, read_json
from treadle.model.loading.source import ModelSource
from treadle.tasks.needs import Need, needs_of, plain_text_need
from treadle.tasks.options import LanguageOptions, ReinforcementOptions
from treadle.tasks.registry import DPO, SFT, Classify, Pretrain, RewardModel

_IMAGE_FLAGS = ["data.image_kwargs", "data.max_image_pixels", "data.fetch_images", "data.image_root"]
_DOCUMENT_FLAGS = ["data.window", "data.document_end"]
_UNTEMPLATED_SHAPES = ("text", PLAIN_TEXT, "token ids")  # These begin the descriptions of rows that get no template.


def input_needs(options: LanguageOptions, source: ModelSource, corpus: Corpus) -> Iterator[Need]:
    """Yield all needs of a run whose data has been read, and whose `--objective` has been loaded."""
    yield from needs_of(options)
    if corpus.kind == "text":
        yield plain_text_need(options)
    yield Need(
        flags=_DOCUMENT_FLAGS,
        met=not corpus.config.earlier_rules,
        what="a new run, since this one reads its data as the release that began it did",
    )
    # Only the start of a stream has been read, and a model that is loaded with its vision tower keeps its processor.
    may_have_images = corpus.has_images or source.towers or any(data.streamed for data in corpus.sources)
    yield Need(flags=_IMAGE_FLAGS, met=may_have_images, what="data with images")
    yield Need(
        flags=["data.encoding"], met=_has_text_files(corpus), what="data in text files, such as JSON Lines or CSV"
    )
    yield Need(
        flags=["quantize"],
        met=_may_have_frozen_model(options),
        what="frozen weights to hold, and this run has none. For QLoRA, add --lora.rank 16",
    )
    if corpus.kind == "chat":
        yield Need(
            flags=[
                "data.system",
                "data.last_reply_only",
                "data.prompt_field",
                "data.response_field",
                "data.context_field",
            ],
            met=_may_have_chats(corpus),
            what="chats, or prompts with replies, and the data has only whole texts or token ids",
        )
        yield from _document_needs(corpus)
    if corpus.kind == "labelled":
        yield Need(
            flags=["data.system", "data.template", "data.template_kwargs"],
            met=not corpus.sources or any(has_chats(data.findings) for data in corpus.sources),
            what="conversations, since a classifier reads a text or a pair of texts without a chat template",
        )
    if isinstance(options, ReinforcementOptions):
        yield Need(
            flags=["rollout.skip_settled"],
            met=_may_repeat_prompts(options, corpus),
            what="a run in which a prompt comes up again: --epochs 2 or more, or --steps for more than one epoch",
        )
    # A reward model or a classifier merges the adapter that it starts from, and trains a new one.
    if source.adapter_rank and options.lora.rank and not isinstance(options, RewardModel | Classify):
        yield from _adapter_needs(options, source)


def _document_needs(corpus: Corpus) -> Iterator[Need]:
    """Yield the needs of the flags that act only on the documents among chats, or only on the chats."""
    may_have_documents = any(data.streamed or data.has_document_windows for data in corpus.sources)
    yield Need(
        flags=_DOCUMENT_FLAGS,
        met=may_have_documents,
        what="documents, which are text files or rows with only a `text`, and the data has none",
    )
    if corpus.valid or corpus.test:
        held_out = chain(*corpus.valid.values(), *corpus.test.values())
        yield Need(
            flags=["eval.replies"],
            met=not all(example.is_document for example in held_out),
            what="held-out chats, and the held-out data has only documents",
        )


def _may_repeat_prompts(options: ReinforcementOptions, corpus: Corpus) -> bool:
    """Return false if the run surely ends before it has taken any prompt twice."""
    if len(corpus.train) != 1:  # A mix repeats its small sources within an epoch.
        return True
    if options.steps is None:
        return (options.epochs or 1) > 1
    data = corpus.train[0]
    most_prompts = options.steps * options.batch_size * (1 + options.rollout.redraws)
    return data.streamed or most_prompts > len(data.examples)


def _has_text_files(corpus: Corpus) -> bool:
    for data in corpus.sources:
        for shard in data.shards:
            if isinstance(shard, DataFile) and format_of(shard.path) not in ("parquet", "arrow"):
                return True
    return False


def _may_have_frozen_model(options: LanguageOptions) -> bool:
    """Return false if the run surely has no frozen model. Whether `--reward` names a model is not known yet."""
    if options.lora.rank or getattr(options.objective, "reference", False):
        return True
    if isinstance(options, DPO):
        return options.dpo.needs_reference
    return not isinstance(options, SFT | Pretrain | RewardModel | Classify)


def _may_have_chats(corpus: Corpus) -> bool:
    for data in corpus.sources:
        if data.streamed or not all(shape.startswith(_UNTEMPLATED_SHAPES) for shape in data.findings.shapes):
            return True
    return False


def _adapter_needs(options: LanguageOptions, source: ModelSource) -> Iterator[Need]:
    """Yield the needs of the `--lora.*` flags where `--model` is an adapter, which trains on with its own settings."""
    _, config_file = locate(source.name, source.revision)
    adapter = read_json(config_file)
    lora = options.lora
    is_same = {
        "lora.alpha": lora.alpha == adapter.get("lora_alpha"),
        "lora.dropout": lora.dropout == adapter.get("lora_dropout"),
        "lora.targets": _layer_names(lora.targets) <= _targets_of(adapter),
        "lora.variant": adapter.get(f"use_{lora.variant}"),
        "lora.also_train": _layer_names(lora.whole_names) <= _layer_names(adapter.get("modules_to_save") or []),
        "new_tokens": not (source.tokens.new and adapter.get("trainable_token_indices")),
    }
    for flag, met in is_same.items():
        what = "a new adapter, and --model is one that keeps its own value (`treadle export` merges it into a model)"
        yield Need(flags=[flag], met=met, what=what)


def _targets_of(adapter: dict[str, Any]) -> set[str]:
    """Return the names of the layers that the adapter with this config is on, and `all-linear`, which names any."""
    names = _layer_names(adapter.get("target_modules") or [])
    names |= _layer_names(adapter.get("target_parameters") or [])
    if "gate_up_proj" in names:  # Stacked experts hold these two layers in one tensor.
        names |= {"gate_proj", "up_proj"}
    return names | {"all-linear"}


def _layer_names(targets: str | list[str]) -> set[str]:
    """Return the last part of each target, such as `q_proj`, since an adapter's config may have whole paths."""
    if isinstance(targets, str):
        targets = targets.split(",")
    return {target.rpartition(".")[2] for target in targets}
