"""The first stage of a language task: find its model and tokenizer, and read its data. No weights are loaded."""

from dataclasses import replace
from functools import cache, partial
from os import PathLike
from pkgutil import resolve_name
from typing import Any

from treadle.checkpoint.restore import as_first_built
from treadle.data.corpus import Corpus, open_corpus
from treadle.data.images.reader import set_images
from treadle.data.images.store import ImageStore
from treadle.errors import InputError, require
from treadle.model.images.processor import give_images
from treadle.model.loading.source import ModelSource, fitted_to, with_tokenizer
from treadle.model.loading.tokenizer import names_a_tokenizer, take_template
from treadle.rollout.user_code import UserFiles, describe, place
from treadle.run import corrected_data
from treadle.run.base_model import model_source
from treadle.run.lifecycle import Run
from treadle.run.special_tokens import with_special_tokens
from treadle.tasks.options import LanguageOptions, is_reinforcement
from treadle.tasks.task import Task


def task_class(options: LanguageOptions) -> type[Task[LanguageOptions]]:
    return resolve_name(options.implementation)


def with_loaded_objective(options: LanguageOptions, files: UserFiles) -> LanguageOptions:
    """The options with an instance in place of an `--objective` that names a class in a file."""
    if not isinstance(options.objective, str):
        return options
    make = files.named(options.objective, "--objective")
    try:
        return replace(options, objective=make())
    except Exception as error:
        raise InputError(f"--objective {options.objective} raised {describe(error)}{place(error)}. Fix it.") from error


def open_inputs(
    options: LanguageOptions, run: Run | None = None, source: ModelSource | None = None
) -> tuple[ModelSource, Any, Corpus]:
    """The model, its tokenizer and the data. `source` is the model, where it has been found already."""
    name = str(options.tokenizer) if isinstance(options.tokenizer, PathLike) else options.tokenizer
    source, tokenizer = with_tokenizer(source or model_source(options, run), name, from_scratch=options.from_scratch)
    store, earlier = ImageStore(options.data.max_image_pixels, options.data.fetch_images), run and run.earlier
    if not earlier or earlier["blueprint"]["towers"]:
        give_images(tokenizer, source.config, source.processor, store, options.data.image_kwargs)
    task, data = task_class(options), options.data
    if data.template is not None and names_a_tokenizer(str(data.template)):
        take_template(tokenizer, str(data.template))
        source, data = fitted_to(source, tokenizer, from_scratch=options.from_scratch), replace(data, template=None)
    corpus = open_corpus(
        task.kind_of_data(options),
        data,
        tokenizer,
        context=source.context,
        seed=options.seed,
        stop_tokens=source.stop_tokens(),
        columns=task.columns_of(options),
        keep_places=corrected_data.keeps_places(run),
    )
    if corpus.has_images:
        _check_with_images(options, corpus)
        source = _whole(source, options, run)
    elif not source.towers or (is_reinforcement(options) and options.rollout.remote):
        set_images(tokenizer, None)
    # For the sampler, and for the export.
    tokenizer.chat_template = corpus.config.renderer.saved_template(scorer=task.scalar_head)
    if run and run.earlier:
        corrected_data.allow_corrections(run, corpus)
        source = as_first_built(source, run.earlier["blueprint"])
    else:
        source = with_special_tokens(source, options, tokenizer, corpus)
    identity = partial(run.mesh.ranks.decide, source.identity) if run else source.identity  # it may read every weight
    return replace(source, identity=cache(identity)), tokenizer, corpus


def _whole(source: ModelSource, options: LanguageOptions, run: Run | None) -> ModelSource:
    """The source with its vision tower."""
    if source.towers:
        return source
    require(not options.from_scratch, "Images do not go with --from_scratch. Save the random model, and name that.")
    return replace(model_source(options, run, towers=True), config=source.config, tokens=source.tokens)


def _check_with_images(options: LanguageOptions, corpus: Corpus) -> None:
    """Refuse what does not go with images."""
    parallel, rollout = options.parallel, options.rollout if is_reinforcement(options) else None
    obstacles = {
        "reward models and PPO read text alone": options.task in ("reward", "ppo"),
        "only --parallel.dp and .replicas spread a vision tower": max(
            parallel.tp, parallel.pp, parallel.cp, parallel.ep
        )
        > 1,
        "rollout workers and servers take text alone. Sample in the trainer": rollout and rollout.remote,
        "an agent is given text alone. Use --rollout.environment or .tools": rollout and rollout.agent,
        "a stream forgets the images of rollouts that a resume needs": rollout
        and any(s.streamed for s in corpus.train),
    }
    for why, applies in obstacles.items():
        require(not applies, f"The data has images, and {why}.")
