"""Calls reward functions, and turns whatever goes wrong in them into one message."""

import asyncio
import inspect
import math
import reprlib
import textwrap
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from treadle.data.sample import Example
from treadle.errors import TreadleError
from treadle.rollout import watchdog
from treadle.rollout.rewards.function import Arguments, RewardBatch, RewardFunction, RewardLogs
from treadle.rollout.user_code import as_float, describe_error, error_location
from treadle.rollout.watchdog import TimedOut, TimeLimit

T = TypeVar("T")

_SEARCH_SECONDS = 30.0  # the time allowed for finding the prompt on which a function fails
_CANCEL_SECONDS = 1.0  # the time allowed for a cancelled async function to clean up
_SHOWN_CHARACTERS = 200  # how much of a prompt an error quotes
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)
_RESUME = "Fix it, and the same command continues the run."


class _WrongShape(Exception):
    """A function returned something other than one value for each completion."""


@dataclass(frozen=True)
class _AsyncOutcome:
    """What an async function returned, or the error that it raised."""

    value: object = None
    error: BaseException | None = None


class RewardCaller:
    """Calls reward functions, plain or async, and gives each call `timeout` seconds."""

    def __init__(self, *, timeout: float, check_stop: Callable[[], None]) -> None:
        self._timeout = timeout
        self._check_stop = check_stop
        self._loop: asyncio.AbstractEventLoop | None = None

    def call_all(
        self, functions: Mapping[str, RewardFunction], batch: RewardBatch, logs: RewardLogs
    ) -> dict[str, list[float | None]]:
        """Return each function's rewards. Plain functions run one after another, and then the async ones together."""
        arguments = {name: batch.arguments(logs) for name in functions}
        started: dict[str, object] = {}  # a plain function's result, or an async function's task

        def run(name: str, work: Callable[[], T]) -> T:
            """Do some of the named function's work under the watchdog, and explain any failure."""
            stuck_message = self._overdue_message(name, batch.examples)
            try:
                return watchdog.call(
                    work, TimeLimit(self._timeout), check_stop=self._check_stop, stuck_message=stuck_message
                )
            except TimedOut as error:
                examples = _examples_in_variables(error.variables, arguments[name], batch.examples)
                raise TreadleError(self._overdue_message(name, examples, error_location(error))) from error
            except _FAILURES as error:
                self._cancel(started.values())
                self._check_stop()
                examples = self._find_failing_examples(functions[name], batch, type(error))
                raise TreadleError(_failure_message(name, error, examples)) from error

        try:
            for name, function in functions.items():
                started[name] = run(name, partial(self._start, function, arguments[name]))
            values = {}
            for name, result in started.items():
                values[name] = run(name, partial(_finish, result, batch))
            # A stop signal often reaches a function's subprocesses too, and then its rewards are not the true ones.
            self._check_stop()
            return {name: _as_rewards(name, values[name], batch.examples) for name in values}
        finally:
            self._cancel(started.values())

    def _overdue_message(self, name: str, examples: Sequence[Example], location: str = "") -> str:
        return (
            f"The reward function {name} did not return within {self._timeout:g} s{location}, "
            f"on {_describe_prompts(examples)}. "
            "Fix it or raise --rollout.reward_timeout, and the same command continues the run."
        )

    def _start(self, function: RewardFunction, arguments: Arguments) -> object:
        """Return a plain function's result, or a task that will run an async function."""
        result = function(arguments)
        if not inspect.isawaitable(result):
            return result
        return self._event_loop().create_task(_await_outcome(result))

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """Return the loop that serves all steps, because a function's HTTP client works only on its first loop."""
        # A loop that is still running belongs to a thread which the watchdog has left behind.
        if self._loop is None or self._loop.is_running():
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, _close_unless_running, self._loop)
        return self._loop

    def _cancel(self, started: Iterable[object]) -> None:
        """Cancel the async functions that have not finished, and let them clean up."""
        for task in started:
            if not isinstance(task, asyncio.Task):
                continue
            loop = task.get_loop()
            if task.done() or loop.is_running():
                continue
            # Cancelling from inside the loop lets a task that never began start, so that it can unwind.
            loop.call_soon(task.cancel)
            with suppress(TimedOut, *_FAILURES):
                watchdog.call(
                    partial(loop.run_until_complete, task),
                    TimeLimit(_CANCEL_SECONDS),
                    check_stop=lambda: None,
                    stuck_message="An async reward function did not return after it was cancelled.",
                )

    def _find_failing_examples(
        self, function: RewardFunction, batch: RewardBatch, error_type: type[BaseException]
    ) -> Sequence[Example]:
        """Call a failed function again on each prompt alone, and return the examples of the first that fails alike.

        If no single prompt does, return all the batch's examples.
        """
        groups = batch.split_by_prompt()
        if len(groups) == 1:
            return batch.examples
        started = []

        def search() -> Sequence[Example]:
            for group in groups:
                try:
                    result = self._start(function, group.arguments(RewardLogs()))
                    started.append(result)
                    _finish(result, group)
                except _FAILURES as error:
                    if type(error) is error_type:
                        return group.examples
            return batch.examples

        try:
            return watchdog.call(
                search,
                TimeLimit(min(self._timeout, _SEARCH_SECONDS)),
                check_stop=self._check_stop,
                stuck_message=f"The reward function {function.name} failed, and hung when it was called again.",
            )
        except TimedOut:
            return batch.examples
        finally:
            self._cancel(started)


def _close_unless_running(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():
        loop.close()


async def _await_outcome(awaitable: Awaitable[object]) -> _AsyncOutcome:
    """Return a failure instead of raising it, so that it is reported once and under its own function's name."""
    try:
        return _AsyncOutcome(value=await awaitable)
    except _FAILURES as error:
        return _AsyncOutcome(error=error)


def _finish(result: object, batch: RewardBatch) -> list[object]:
    """Wait for a started function, and return its values once it is clear that each completion has one."""
    if isinstance(result, asyncio.Task):
        outcome: _AsyncOutcome = result.get_loop().run_until_complete(result)
        if outcome.error is not None:
            raise outcome.error
        result = outcome.value
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
        raise _WrongShape(f"returned {reprlib.repr(result)} and not a list with a reward for each completion")
    values = list(result)
    if len(values) != len(batch.texts):
        raise _WrongShape(f"returned {len(values)} rewards for {len(batch.texts)} completions")
    return values


def _as_rewards(name: str, values: Sequence[object], examples: Sequence[Example]) -> list[float | None]:
    """Convert the named function's values to floats, with None for None and NaN. Any other value is an error."""
    rewards: list[float | None] = []
    for value, example in zip(values, examples, strict=True):
        if value is None:
            rewards.append(None)
            continue
        number = as_float(value)
        if number is None or math.isinf(number):
            raise TreadleError(
                f"The reward function {name} returned {reprlib.repr(value)} on {_describe_prompts([example])}. "
                f"A reward is a finite number, or None to leave the sample out. {_RESUME}"
            )
        if math.isnan(number):
            rewards.append(None)
        else:
            rewards.append(number)
    return rewards


def _examples_in_variables(
    variables: Sequence[object], arguments: Arguments, examples: Sequence[Example]
) -> Sequence[Example]:
    """Return the examples that a hung function was working on, or all of them if its variables do not tell.

    Another call would hang again. So this looks for a local variable that holds an argument of one prompt alone.
    """
    examples_by_object: dict[int, set[Example]] = defaultdict(set)
    for column in arguments.values():
        if not isinstance(column, list):
            continue
        # The function may have changed the length of the list.
        for cell, example in zip(column, examples, strict=False):
            for part in _recognisable_parts(cell):
                examples_by_object[id(part)].add(example)
    for variable in variables:
        owners = examples_by_object[id(variable)]
        row_ids = {example.id for example in owners}
        if len(row_ids) == 1:
            return list(owners)
    return examples


def _recognisable_parts(cell: object) -> list[object]:
    """Return the cell and, for a chat, its last message's content. Numbers and empty values do not identify a row."""
    parts = [cell]
    if isinstance(cell, list) and cell and isinstance(cell[-1], dict):
        parts.append(cell[-1].get("content"))
    return [part for part in parts if isinstance(part, str | list | dict) and part]


def _failure_message(name: str, error: BaseException, examples: Sequence[Example]) -> str:
    problem = f"raised {describe_error(error)}{error_location(error)}"
    if isinstance(error, _WrongShape):
        problem = str(error)
    message = f"The reward function {name} {problem}, on {_describe_prompts(examples)}."
    is_misused_list = isinstance(error, AttributeError | TypeError) and "'list'" in str(error)
    if is_misused_list and isinstance(examples[0].prompt, list):
        message += ' That prompt is a list of messages, so the text of its reply is completion[0]["content"].'
    return f"{message} {_RESUME}"


def _describe_prompts(examples: Sequence[Example]) -> str:
    """Return a phrase for an error message, which names the examples' rows and quotes the first prompt."""
    row_ids = list(dict.fromkeys(example.id for example in examples))
    quoted = _quote_prompt(examples[0])
    if len(row_ids) == 1:
        return f"the prompt of row {row_ids[0]}, {quoted}"
    rows = textwrap.shorten(", ".join(map(str, row_ids)), width=80, placeholder=" ...")
    return f"the prompts of rows {rows} (the first is {quoted})"


def _quote_prompt(example: Example) -> str:
    """Quote the end of a prompt, because prompts often start with the same instructions or few-shot examples."""
    if isinstance(example.prompt, list) and example.prompt:
        text = str(example.prompt[-1].get("content"))
    else:
        text = str(example.prompt)
    if len(text) > _SHOWN_CHARACTERS:
        text = "..." + text[-_SHOWN_CHARACTERS:]
    return repr(text)
