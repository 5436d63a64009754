"""The reward `judge:MODEL`, which turns a batch of rollouts into questions, and their verdicts into rewards."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.data.sample import Example
from treadle.errors import InputError, TreadleError, first_line, require
from treadle.report.secrets import redact
from treadle.rollout.options import JudgeOptions
from treadle.rollout.rewards.function import RewardBatch, first_value, require_column
from treadle.rollout.rewards.items import JUDGE
from treadle.rollout.rewards.judge.backend import JudgeBackend, NoVerdict
from treadle.rollout.rewards.judge.journal import VerdictJournal
from treadle.rollout.rewards.judge.questions import BEST_SCORE, Case, Question, QuestionWriter, Verdict, digest

_RUBRIC_SUFFIXES = (".md", ".txt")


@dataclass(frozen=True, kw_only=True)
class Sampled:
    """What a judge needs to know of how a batch was sampled. Each sequence has one entry for each completion."""

    groups: Sequence[int]  # equal for the completions of one group
    # The text that the policy began from, where tools, an environment or an agent may have added to the row's prompt.
    openings: Sequence[str | None]
    seed: int
    is_evaluation: bool

    @classmethod
    def alone(cls, count: int) -> "Sampled":
        """Describe this many plain replies, each of which is a group of its own."""
        return cls(groups=range(count), openings=[None] * count, seed=0, is_evaluation=False)


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """The judge's result for a batch. Each list has one entry for each completion."""

    rewards: list[float | None]  # from 0 to 1, and never None
    reasons: list[str]


@dataclass(frozen=True, kw_only=True)
class _Showing:
    """A question, and for each reply that it shows, the indices of the completions which are that reply."""

    question: Question
    completions: list[list[int]]


class Judge:
    """Rewards each completion with a model's score for it. If any verdict cannot be had, the run stops."""

    name = JUDGE

    def __init__(self, model: str, options: JudgeOptions, backend: JudgeBackend, journal: VerdictJournal) -> None:
        self._model = model
        self._options = options
        self._backend = backend
        self._journal = journal
        self._writer = QuestionWriter(read_rubric(options.rubric), backend.special_tokens)
        self.answer_columns = (options.reference,) if options.reference else ()

    def check(self, example: Example) -> None:
        """Refuse a row that lacks the column of the reference answer."""
        if self.answer_columns:
            require_column(example, self.answer_columns, reward=self.name, advice="Correct --judge.reference.")

    def score(self, batch: RewardBatch, sampled: Sampled) -> Judgement:
        """Return the completions' rewards, and ask only for the verdicts that the journal lacks."""
        showings = self._showings(batch, sampled)
        keys = {showing.question: self._key(showing.question, sampled) for showing in showings}

        def keep(verdicts_by_question: Mapping[Question, list[Verdict]]) -> None:
            self._journal.add(
                {keys[question]: _masked(verdicts) for question, verdicts in verdicts_by_question.items()}
            )

        self._journal.open_step(batch.state.step)
        unanswered = [question for question, key in keys.items() if key not in self._journal]
        try:
            if unanswered:
                self._backend.ask(unanswered, keep)
        except NoVerdict as error:
            showing = next(showing for showing in showings if showing.question == error.question)
            row = batch.examples[showing.completions[0][0]].id
            raise TreadleError(
                f"The judge {self._model} {error.problem}. It was asked about the prompt of row {row}. {error.remedy}"
            ) from None

        verdicts_by_completion: list[list[Verdict]] = [[] for _ in batch.examples]
        for showing in showings:
            for indices, verdict in zip(showing.completions, self._journal[keys[showing.question]], strict=True):
                for index in indices:
                    verdicts_by_completion[index].append(verdict)
        return Judgement(
            rewards=[_reward(verdicts) for verdicts in verdicts_by_completion],
            reasons=[_reasons(verdicts) for verdicts in verdicts_by_completion],
        )

    def _showings(self, batch: RewardBatch, sampled: Sampled) -> list[_Showing]:
        """Return the questions about a batch: one for each reply, or in ranking, two for each group."""
        cases = [self._case(batch, index, opening) for index, opening in enumerate(sampled.openings)]
        groups = sampled.groups
        # Scores from a comparison depend on the other replies, so they could not show progress between evaluations.
        if self._options.mode == "score" or sampled.is_evaluation:
            groups = range(len(cases))

        # Equal replies are shown once, so that neither chance nor their places can give one of them an advantage.
        equal_replies_by_group: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, (group, case) in enumerate(zip(groups, cases, strict=True)):
            equal_replies_by_group[group][digest(sampled.seed, vars(case))].append(index)

        showings = []
        for equal_replies in equal_replies_by_group.values():
            # Judges favour some places in a list. So the order is random, and the reverse order is shown too.
            shuffled = [equal_replies[checksum] for checksum in sorted(equal_replies)]
            orders = [shuffled]
            if len(shuffled) > 1:
                orders.append(shuffled[::-1])
            for order in orders:
                question = self._writer.question([cases[indices[0]] for indices in order])
                showings.append(_Showing(question=question, completions=order))
        return showings

    def _case(self, batch: RewardBatch, index: int, opening: str | None) -> Case:
        example = batch.examples[index]
        reference = first_value(example.columns, self.answer_columns)
        if opening is not None:
            return Case(prompt=opening, reply=batch.turns[index], reference=reference)
        return Case(prompt=example.conversation or example.prompt or "", reply=batch.texts[index], reference=reference)

    def _key(self, question: Question, sampled: Sampled) -> str:
        """Return a question's key in the journal. Training takes no verdict from an evaluation, which may be off."""
        return digest(self._model, question.messages, sampled.is_evaluation)


def read_rubric(rubric: str | Path | None) -> str:
    """Return the text of `--judge.rubric`, which is that text or the name of a file."""
    text = str(rubric or "").strip()
    try:
        is_file = Path(text).expanduser().is_file()
    except (OSError, ValueError, RuntimeError):  # A long text cannot be a path at all.
        is_file = False
    looks_like_file = isinstance(rubric, Path) or (text.endswith(_RUBRIC_SUFFIXES) and len(text.split()) == 1)
    if is_file or looks_like_file:
        try:
            text = Path(text).expanduser().read_text(encoding="utf-8-sig").strip()
        except (OSError, ValueError) as error:
            raise InputError(
                f"--judge.rubric {text} cannot be read ({first_line(error)}). Give a UTF-8 file, or the text itself."
            ) from None
    require(text, "A judge needs --judge.rubric, which says what a good reply is. Give its text, or a file with it.")
    return text


def _masked(verdicts: Sequence[Verdict]) -> list[Verdict]:
    return [replace(verdict, reason=redact(verdict.reason)) for verdict in verdicts]


def _reward(verdicts: Sequence[Verdict]) -> float:
    return statistics.fmean(verdict.score for verdict in verdicts) / BEST_SCORE


def _reasons(verdicts: Sequence[Verdict]) -> str:
    return "\n".join(f"{verdict.score:g}/{BEST_SCORE}: {verdict.reason}" for verdict in verdicts)
