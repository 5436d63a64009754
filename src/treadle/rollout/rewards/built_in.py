"""The built-in rewards. Each gives 1 or 0, or None where the row has no usable answer."""

import importlib.util
import re
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeGuard

from treadle.data.formats.messages import Message
from treadle.errors import InputError, require
from treadle.rollout.rewards.function import RewardFunction, first_value
from treadle.rollout.rewards.numbers import final_number

ANSWER_COLUMNS = ("answer", "solution", "ground_truth")

_MATH_VERIFY_SECONDS = 5

# A comparison takes a reply and an answer, and returns whether they match, or None if the answer is not usable.
_Comparison = Callable[[str, str], bool | None]


def _same_text(reply: str, answer: str) -> bool:
    return reply.strip() == answer.strip()


def _same_number(reply: str, answer: str) -> bool | None:
    expected = final_number(answer)
    if expected is None:
        return None
    return final_number(reply) == expected


def _same_math(reply: str, answer: str) -> bool | None:
    from math_verify import parse, verify

    # math-verify can give up on one slow reply, which then scores 0. It does so with `signal.alarm`, which works only
    # on the main thread. On any thread, the watchdog limits the time of the whole batch.
    seconds = None
    if threading.current_thread() is threading.main_thread():
        seconds = _MATH_VERIFY_SECONDS
    expected = parse(_delimited_answer(answer), parsing_timeout=seconds)
    if not expected:
        return None
    given = parse(reply, parsing_timeout=seconds)
    return bool(verify(expected, given, timeout_seconds=seconds))


def _delimited_answer(answer: str) -> str:
    r"""Return the final answer, between dollar signs if it is bare LaTeX.

    math-verify finds LaTeX only between delimiters, and would read a bare 2\sqrt{3} as 2.
    """
    answer = answer.rpartition("####")[2].strip()  # GSM8K's worked answers end in "#### 72".
    has_delimiters = re.search(r"(?<!\\)\$|\\boxed|\\\[|\\\(", answer)
    outside_braces = re.sub(r"\{[^{}]*\}", "", answer)
    is_prose = re.search(r"(?<![\\\w])[A-Za-z]{2,} [A-Za-z]{2,}", outside_braces)
    if has_delimiters or is_prose:
        return answer
    return f"${answer}$"


def _text_of(value: object) -> str:
    """Return a string or a number as text. For a chat, return the text of its last message."""
    if _is_chat(value):
        return str(value[-1]["content"])
    return str(value)


def _is_chat(value: object) -> TypeGuard[list[Message]]:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[-1], dict) and "content" in value[-1]


def _grade(reply: str, answer: object, compare: _Comparison) -> float | None:
    """Return 1 if the reply matches the answer or one of a list of answers, 0 if not, and None if none is usable."""
    accepted_answers = [answer]
    if isinstance(answer, list) and not _is_chat(answer):
        accepted_answers = answer
    verdicts = []
    for accepted in accepted_answers:
        if accepted is None:
            continue
        verdict = compare(reply, _text_of(accepted))
        if verdict is not None:
            verdicts.append(verdict)
    if not verdicts:
        return None
    return float(any(verdicts))


def _answer_reward(name: str, compare: _Comparison, column: str) -> RewardFunction:
    """Build a reward that compares each reply with the answer in `column`, or in the usual columns if that is empty."""
    answer_columns: tuple[str, ...] = ANSWER_COLUMNS
    if column:
        answer_columns = (column,)

    def reward(completions: list[object], **arguments: object) -> list[float | None]:
        rewards = []
        for index, completion in enumerate(completions):
            row = {key: values[index] for key, values in arguments.items() if isinstance(values, list)}
            answer = first_value(row, answer_columns)
            rewards.append(_grade(_text_of(completion), answer, compare))
        return rewards

    return RewardFunction(
        name=name,
        call=reward,
        required_columns=(answer_columns,),
        missing_column_advice=(
            f"Name the answer's column, as in --reward {name}:COLUMN, or {name}:OUTER.INNER for a nested one."
        ),
        answer_columns=answer_columns,
    )


def _math_reward(column: str) -> RewardFunction:
    require(importlib.util.find_spec("math_verify"), "The reward math needs math-verify: pip install 'treadle[math]'.")
    return _answer_reward("math", _same_math, column)


def _regex_reward(pattern: str) -> RewardFunction:
    require(pattern, "The reward regex needs a pattern, as in --reward 'regex:<answer>.*</answer>'.")
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise InputError(f"The reward's pattern {pattern!r} is not a regular expression: {error}.") from error

    def reward(completions: list[object]) -> list[float]:
        rewards = []
        for completion in completions:
            match = compiled.search(_text_of(completion))
            rewards.append(float(match is not None))
        return rewards

    return RewardFunction.from_callable(reward, name="regex")


# Each of these builds a reward from what follows the colon in `--reward NAME:ARGUMENT`.
BUILT_IN: dict[str, Callable[[str], RewardFunction]] = {
    "exact": partial(_answer_reward, "exact", _same_text),
    "number": partial(_answer_reward, "number", _same_number),
    "math": _math_reward,
    "regex": _regex_reward,
}
