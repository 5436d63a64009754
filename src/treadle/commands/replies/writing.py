"""Takes a file of prompts through `treadle generate`: sample and score a batch at a time, then keep and sum up."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from treadle.commands.loaded_model import LoadedModel
from treadle.commands.prompt_file import read_prompts
from treadle.commands.replies.file import Job, RepliesFile, claimed
from treadle.commands.replies.keeping import kept_rows, least_kept_reward
from treadle.commands.replies.options import ReplyOptions
from treadle.commands.replies.progress import Progress
from treadle.commands.replies.rows import RowWriter
from treadle.commands.replies.settings import ReplySettings
from treadle.commands.replies.summary import Summary
from treadle.data.formats.chat import Renderer
from treadle.data.options import DataOptions
from treadle.data.sample import Example
from treadle.errors import renaming_flags, require
from treadle.loop.state import State
from treadle.report.jsonl import JsonObject
from treadle.report.run_log import console_log
from treadle.rollout.dialogue import RolloutSpec, SingleTurnDialogue
from treadle.rollout.rewards.combined import Rewards
from treadle.rollout.rewards.identity import reward_identity
from treadle.rollout.scoring import Scorer, check_prompts, with_rewards
from treadle.rollout.user_code import UserFiles

_AT_ONCE = 256  # So many replies are sampled and scored together, and so many at most are lost in a stop.
_EPISODE = 1  # Any episode but that of an evaluation lets a judge rank a prompt's replies.


def write_replies(
    model: LoadedModel, data: DataOptions, path: Path, settings: ReplySettings, options: ReplyOptions
) -> dict[str, float]:
    """Write the replies to the prompts of `data.train` to `path`, or finish doing so. Return their metrics."""
    require(
        options.samples == 1 or settings.temperature > 0,
        f"--temperature 0 always takes the likeliest token, so all {options.samples} --samples would be the same.",
    )
    with console_log(), claimed(path, data.train), renaming_flags({"--rollout.reward_timeout": "--reward_timeout"}):
        data = _as_prompts(data, model, settings, options)
        prompts, data_identity = read_prompts(data, model.tokenizer, model.source.context)
        replier = _Replier(model, data, prompts, settings, options)

        prompts_at_once = max(_AT_ONCE // options.samples, 1)
        job = Job(
            checksum=replier.checksum(data_identity),
            settings=replier.describe(data_identity),
            row_count=len(prompts) * options.samples,
            rows_per_batch=prompts_at_once * options.samples,
        )
        file = RepliesFile(path, job)
        unanswered = range(file.count // options.samples, len(prompts))
        with closing(Progress(done=file.count, total=job.row_count)) as progress:
            for start in unanswered[::prompts_at_once]:
                file.add(replier.rows(prompts[start : start + prompts_at_once], progress))
                progress.end_batch()
        return _finish(file, options)


def _as_prompts(data: DataOptions, model: LoadedModel, settings: ReplySettings, options: ReplyOptions) -> DataOptions:
    """Return the options with which the prompts are read."""
    system = settings.system or data.system
    require(settings.chat or not system, "--system needs the chat template, so it does not go with --chat false.")
    uses_template = settings.chat and bool(model.tokenizer.chat_template)
    chat_prompts: bool | None = uses_template
    if uses_template and options.reward is not None:
        chat_prompts = data.chat_prompts or None  # As in RL, a reward function then gets a string prompt as a string.
    return replace(data, overlong=data.overlong or "refuse", system=system, chat_prompts=chat_prompts)


def _finish(file: RepliesFile, options: ReplyOptions) -> dict[str, float]:
    summary = Summary(file.groups(), options)
    min_reward = least_kept_reward(options, summary.rewards)
    if options.keep == "all":
        kept = file.finish()
    else:
        kept = file.finish(kept_rows(file.groups(), as_pairs=options.keep == "pairs", min_reward=min_reward))
    summary.log(kept=kept, min_reward=min_reward)
    return summary.metrics() | {"kept": kept}


class _Replier:
    """Samples and scores the replies to some of the `prompts`, all of which it has checked against the reward."""

    def __init__(
        self,
        model: LoadedModel,
        data: DataOptions,
        prompts: Sequence[Example],
        settings: ReplySettings,
        options: ReplyOptions,
    ) -> None:
        self._model = model
        self._settings = settings
        self._options = options
        self._sampling = settings.sampling(model.stop_tokens)
        self._grammar = settings.grammar()
        self._model_identity = model.source.identity()  # This may read every weight.
        self._row_writer = RowWriter(model, Renderer(model.tokenizer, data.template_kwargs), options)
        rewards = None
        if options.reward is not None:
            rewards = Rewards(
                options.reward,
                UserFiles(),
                timeout=options.reward_timeout,
                device=model.device,
                dtype=model.dtype,
                judge=options.judge,
                sandbox=options.sandbox,
            )
            check_prompts(rewards, prompts, model.images)
        self._scorer = Scorer(rewards=rewards, decode=model.decode, images=model.images, state=State())

    def rows(self, prompts: Sequence[Example], progress: Progress) -> list[JsonObject]:
        """Return a row for each reply to these prompts. The sampler computes what their prompts share only once."""
        samples = self._options.samples
        specs = []
        for prompt in prompts:
            for sample_index in range(samples):
                seed = self._settings.seed_of(prompt.id, sample_index)
                specs.append(
                    RolloutSpec(
                        example=prompt, seed=seed, sampling=self._sampling, episode=_EPISODE, group=prompt.id, step=0
                    )
                )
        requests = [spec.request(spec.example.samples[0].tokens.tolist(), grammar=self._grammar) for spec in specs]
        completions = self._model.sampler.sample(requests, self._sampling, on_completion=progress.count_reply)

        rollouts = []
        for spec, request, completion in zip(specs, requests, completions, strict=True):
            rollouts.append(spec.empty_rollout().with_call(request.prompt, completion))
        result = self._scorer.score([SingleTurnDialogue(spec) for spec in specs], rollouts)
        rows = []
        for index, rollout in enumerate(with_rewards(rollouts, result)):
            rows.append(self._row_writer.row(specs[index].example, rollout, sample_index=index % samples))
        return rows

    def checksum(self, data_identity: dict[str, str]) -> str:
        """Return the checksum by which an unfinished file is found. Stored files depend on its exact form."""
        text = repr((self._model_identity, data_identity, self._sampling, self._settings.seed)) + self._grammar
        if self._options.makes_training_rows:
            text += repr((self._options.samples, reward_identity(self._options.reward, self._options.judge)))
        return _digest(text)

    def describe(self, data_identity: dict[str, str]) -> dict[str, str]:
        """Return all that decides the rows of the replies, by the flag that sets it."""
        options = self._options
        values = asdict(self._settings) | {
            "model": self._model_identity,
            "precision": self._model.quantize or self._model.dtype,
            "data": _digest(repr(data_identity)),
            "schema": _digest(self._grammar),
            "stop": self._sampling.stop_strings,
            "samples": options.samples,
            "reward": reward_identity(options.reward, options.judge),
            "min_reward": float(options.pass_reward),  # It decides the labels.
        }
        if options.reward is not None:
            values |= {f"sandbox.{name}": float(limit) for name, limit in asdict(options.sandbox).items()}
        return {f"--{name}": str(value) for name, value in values.items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
