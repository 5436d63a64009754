"""Finds a language task's model and tokenizer, reads its data, and creates the task. None of this loads weights."""

from dataclasses import replace
from functools import cache, partial
from os import PathLike
from pkgutil import resolve_name
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from treadle.checkpoint.restore import as_first_built
from treadle.data.corpus import Corpus, open_corpus
from treadle.data.formats.prelude import SYSTEM_PUT_IN, TOOLS_PUT_IN
from treadle.data.images.reader import set_images
from treadle.data.images.store import ImageStore
from treadle.errors import InputError, import_extra, require
from treadle.model.images.processor import give_images
from treadle.model.loading.source import ModelSource
from treadle.model.loading.tokenizer import names_a_tokenizer, take_template
from treadle.model.loading.tokenizer_choice import fitted_to, with_new_tokens, with_tokenizer
from treadle.rollout.user_code import UserFiles, describe_error, error_location
from treadle.run import corrected_data
from treadle.run.base_model import model_source
from treadle.run.lifecycle import Run
from treadle.run.special_tokens import with_special_tokens
from treadle.tasks.context import Context
from treadle.tasks.loss_weights import check_loss_weights
from treadle.tasks.options import LanguageOptions, is_reinforcement
from treadle.tasks.task import Task


class Inputs(NamedTuple):
    """What a language task starts from: a model whose weights are not loaded yet, its tokenizer, and the data."""

    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus


def open_inputs(options: LanguageOptions, run: Run | None = None, source: ModelSource | None = None) -> Inputs:
    """Find the model and its tokenizer, and tokenize the data.

    Pass `run` when training, so that a resume gets the model that the run began with. Pass `source` if the model has
    been found already.
    """
    # A resumed run builds its model as the checkpoint's blueprint describes it.
    blueprint = run.stored_record["blueprint"] if run and run.stored_record else None
    if source is None:
        source = model_source(options, run)
    tokenizer_name = str(options.tokenizer) if isinstance(options.tokenizer, PathLike) else options.tokenizer
    # Only pretraining can teach a model other token ids. A resumed run keeps the tokenizer that it began with.
    needs_same_ids = blueprint is None and options.task != "pretrain"
    source, tokenizer = with_tokenizer(
        source, tokenizer_name, from_scratch=options.from_scratch, needs_same_ids=needs_same_ids
    )
    if options.new_tokens:
        source = with_new_tokens(source, tokenizer, options.new_tokens, from_scratch=options.from_scratch)

    data = options.data
    if is_reinforcement(options) and options.rollout.verifiers_name:
        tasks = import_extra("treadle.rollout.envs.verifiers_tasks", "verifiers", "A verifiers environment")
        data = tasks.with_tasks(data, options.rollout)
    if blueprint is None or blueprint["towers"]:  # A run that began without images goes on without them.
        store = ImageStore(data.max_image_pixels, data.fetch_images)
        give_images(tokenizer, source.config, source.processor, store, data.image_kwargs)
    if data.template is not None and names_a_tokenizer(str(data.template)):
        # Another tokenizer's chat template may bring new special tokens, for which the model needs embedding rows.
        take_template(tokenizer, str(data.template))
        source = fitted_to(source, tokenizer, from_scratch=options.from_scratch)
        data = replace(data, template=None)

    task_type = task_class(options)
    corpus = open_corpus(
        task_type.kind_of_data(options),
        data,
        tokenizer,
        context=source.context,
        seed=options.seed,
        stop_tokens=source.stop_tokens(),
        columns=task_type.columns_of(options),
        needs_verdict="label" in task_type.columns,
        has_rewards=_may_read_other_columns(options),
        keep_places=corrected_data.keeps_places(run),
        earlier_rules=corrected_data.keeps_earlier_rules(run),
    )

    samples_remotely = is_reinforcement(options) and options.rollout.remote
    if corpus.has_images:
        _check_options_suit_images(options, corpus)
        source = _with_vision_tower(source, options, run)
    elif not source.towers or samples_remotely:
        set_images(tokenizer, None)
    # The sampler and the exported model must format chats as the training data was formatted.
    with_prelude = _needs_prelude(options, corpus)
    renderer = corpus.config.renderer
    if corpus.kind == "labelled":  # A classifier reads a chat just as its template writes it.
        tokenizer.chat_template = renderer.template.for_export(fixed_date=True, with_prelude=with_prelude)
    else:
        tokenizer.chat_template = renderer.saved_template(scorer=task_type.scalar_head, with_prelude=with_prelude)

    if run is not None and blueprint is not None:
        corrected_data.allow_corrections(run, corpus)
        source = as_first_built(source, blueprint)
    else:
        source = with_special_tokens(source, options, tokenizer, corpus)
    return Inputs(source=_with_cached_identity(source, run), tokenizer=tokenizer, corpus=corpus)


def _may_read_other_columns(options: LanguageOptions) -> bool:
    """Return whether the run has a reward, an environment or an agent that may want a row's columns for itself."""
    if not is_reinforcement(options):
        return False
    reads_only_the_answer = options.reward in (None, [], "exact", "number", "math")
    return not reads_only_the_answer or options.rollout.environment is not None or options.rollout.agent is not None


def _needs_prelude(options: LanguageOptions, corpus: Corpus) -> bool:
    """Return whether the run may train on tools or system messages that the template's prelude has to put in."""
    if is_reinforcement(options) and options.rollout.multi_turn:
        return True
    for source in corpus.train:
        has_unread_chats = source.streamed and corpus.kind != "text"
        if has_unread_chats or source.findings.counts.keys() & {SYSTEM_PUT_IN, TOOLS_PUT_IN}:
            return True
    return False


def _with_cached_identity(source: ModelSource, run: Run | None) -> ModelSource:
    """Return the source with an `identity` that is computed once, on the first rank, since it may read every weight."""
    identity = source.identity
    if run is not None:
        identity = partial(run.mesh.ranks.run_on_first, identity)
    return replace(source, identity=cache(identity))


def _with_vision_tower(source: ModelSource, options: LanguageOptions, run: Run | None) -> ModelSource:
    """Return a source that loads the whole vision-language model, and not only its language model."""
    if source.towers:
        return source
    require(not options.from_scratch, "Images do not go with --from_scratch. Save the random model, and name that.")
    whole = model_source(options, run, towers=True)
    return replace(whole, config=source.config, tokens=source.tokens)


def _check_options_suit_images(options: LanguageOptions, corpus: Corpus) -> None:
    """Refuse the tasks and the flags that cannot work with images in the data."""
    parallel = options.parallel
    require(options.task not in ("reward", "ppo"), "The data has images, and reward models and PPO read text alone.")
    require(
        max(parallel.tp, parallel.pp, parallel.cp, parallel.ep) <= 1,
        "The data has images, and only --parallel.dp and --parallel.replicas can spread a vision tower over ranks.",
    )
    if not is_reinforcement(options):
        return
    require(
        not options.rollout.remote,
        "The data has images, and rollout workers and servers take text alone. Sample in the trainer.",
    )
    require(
        not options.rollout.agent,
        "The data has images, and an agent is given text alone. Use --rollout.environment or --rollout.tools.",
    )
    require(
        not any(source.streamed for source in corpus.train),
        "The data has images, and a stream does not keep the images that a resume needs for its rollouts. "
        "Train on this data without streaming it.",
    )


def with_loaded_objective(options: LanguageOptions, files: UserFiles) -> LanguageOptions:
    """If `--objective` names a class as FILE.py:CLASS, return the options with an instance of that class instead."""
    if not isinstance(options.objective, str):
        return options
    objective_class = files.load(options.objective, "--objective")
    try:
        return replace(options, objective=objective_class())
    except Exception as error:
        raise InputError(
            f"--objective {options.objective} raised {describe_error(error)}{error_location(error)}. Fix it."
        ) from error


def task_class(options: LanguageOptions) -> type[Task[LanguageOptions]]:
    """Import and return the subclass of `Task` that these options are for."""
    return resolve_name(options.implementation)


def new_task(options: LanguageOptions, context: Context, source: ModelSource) -> Task[LanguageOptions]:
    """Create the task, and refuse a `--model` that does not suit it."""
    task_type = task_class(options)
    task = task_type(options, replace(context, model_labels=source.labels))
    check_loss_weights(context.corpus, task.objective, one_term_per_row=options.task in ("dpo", "kto", "reward"))
    if source.scalar:
        require(task.scalar_head, f"--model {source.name} is a reward model, which predicts no tokens.")
    if source.adapter_rank is not None:
        require(
            options.lora.rank in (0, source.adapter_rank),
            f"--model is an adapter of rank {source.adapter_rank}. Pass that as --lora.rank to train it further, "
            "or 0 to merge it and train the whole model.",
        )
    return task
