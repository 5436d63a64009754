"""Calling reward functions, and turning whatever goes wrong in them into one message."""

import asyncio
import inspect
import math
import reprlib
import textwrap
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from treadle.data.sample import Example
from treadle.errors import TreadleError
from treadle.rollout.rewards.function import Function, Inputs, Logs
from treadle.rollout.rewards.watchdog import Overdue, Watchdog
from treadle.rollout.user_code import describe, place

_SEARCH_SECONDS = 30.0  # for finding the prompt on which a function fails
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)
_RESUME = "Fix it, and the same command continues the run."


class _WrongShape(Exception):
    """A function returned something other than one value for each completion."""


class Caller:
    """Calls reward functions, plain or async, each within a time limit."""

    def __init__(self, timeout: float, check_stop: Callable[[], None], watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._timeout = timeout
        self._check_stop = check_stop
        self._loop: asyncio.AbstractEventLoop | None = None

    def call_all(self, functions: Mapping[str, Function], inputs: Inputs, logs: Logs) -> dict[str, list[float | None]]:
        """Each function's rewards. Plain functions run one after another, and then the async ones together."""
        arguments = {name: inputs.arguments(logs) for name in functions}
        results: dict[str, Any] = {}

        def guarded(name: str, step: Callable[[], Any]) -> Any:
            stuck = self._overdue_message(name, inputs.examples)
            try:
                return self._watchdog.run(step, seconds=self._timeout, check_stop=self._check_stop, stuck_message=stuck)
            except Overdue as error:
                examples = _hung_on(error.variables, arguments[name], inputs.examples) or inputs.examples
                raise TreadleError(self._overdue_message(name, examples, place(error))) from error
            except _FAILURES as error:
                self._cancel(results.values())
                self._check_stop()
                what = str(error) if isinstance(error, _WrongShape) else f"raised {describe(error)}{place(error)}"
                where = _prompts(self._failing_alone(functions[name], inputs, type(error)) or inputs.examples)
                raise TreadleError(f"The reward function {name} {what}, on {where}. {_RESUME}") from error

        try:
            for name, function in functions.items():
                results[name] = guarded(name, partial(self._start, function, arguments[name]))
            values = {name: guarded(name, partial(self._finish, result, inputs)) for name, result in results.items()}
            # A stop signal often reaches a function's subprocesses too, and then its rewards are not the true ones.
            self._check_stop()
            return {name: _numbers(name, given, inputs.examples) for name, given in values.items()}
        finally:
            self._cancel(results.values())

    def _overdue_message(self, name: str, examples: Sequence[Example], location: str = "") -> str:
        return (
            f"The reward function {name} did not return within {self._timeout:g} s{location}, on {_prompts(examples)}. "
            "Fix it or raise --rollout.reward_timeout, and the same command continues the run."
        )

    def _start(self, function: Function, arguments: dict[str, Any]) -> Any:
        result = function(arguments)
        if not inspect.isawaitable(result):
            return result
        # One loop serves all steps, because a client that a function keeps belongs to the loop where it first ran.
        if self._loop is None or self._loop.is_running():
            self._loop = loop = asyncio.new_event_loop()
            weakref.finalize(self, lambda: loop.is_running() or loop.close())
        return self._loop.create_task(_outcome(result))

    def _finish(self, result: Any, inputs: Inputs) -> list[Any]:
        if isinstance(result, asyncio.Task):
            result, error = result.get_loop().run_until_complete(result)
            if error:
                raise error
        if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
            raise _WrongShape(f"returned {reprlib.repr(result)} and not a list with a reward for each completion")
        values = list(result)
        if len(values) != len(inputs.texts):
            raise _WrongShape(f"returned {len(values)} rewards for {len(inputs.texts)} completions")
        return values

    def _cancel(self, results: Iterable[Any]) -> None:
        for task in results:
            if isinstance(task, asyncio.Task) and not task.done() and not task.get_loop().is_running():
                # Cancelling from inside the loop lets a task that never began start, so that it can unwind.
                task.get_loop().call_soon(task.cancel)
                with suppress(Overdue, *_FAILURES):
                    self._watchdog.run(
                        partial(task.get_loop().run_until_complete, task),
                        seconds=1,
                        check_stop=lambda: None,
                        stuck_message="An async reward function did not return after it was cancelled.",
                    )

    def _failing_alone(self, function: Function, inputs: Inputs, failure: type) -> Sequence[Example]:
        """A function gets the whole batch, so the prompt at fault is found by calling it again on each."""
        started = []

        def search() -> Sequence[Example]:
            for group in inputs.by_prompt():
                try:
                    started.append(self._start(function, group.arguments(Logs())))
                    self._finish(started[-1], group)
                except _FAILURES as error:
                    if type(error) is failure:
                        return group.examples
            return ()

        if len({example.id for example in inputs.examples}) == 1:
            return inputs.examples
        try:
            return self._watchdog.run(
                search,
                seconds=min(self._timeout, _SEARCH_SECONDS),
                check_stop=self._check_stop,
                stuck_message=f"The reward function {function.name} failed, and hung when it was called again.",
            )
        except Overdue:
            return ()
        finally:
            self._cancel(started)


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """A failure is a value here, so that it is reported once and under its own function's name."""
    try:
        return await awaitable, None
    except _FAILURES as error:
        return None, error


def _numbers(name: str, values: list[Any], examples: Sequence[Example]) -> list[float | None]:
    numbers: list[float | None] = []
    for value, example in zip(values, examples, strict=True):
        number = math.nan if value is None else math.inf
        if hasattr(value, "__float__") and not isinstance(value, str):
            with suppress(Exception):  # such as an array of several numbers
                number = float(value)
        if math.isinf(number):
            raise TreadleError(
                f"The reward function {name} returned {reprlib.repr(value)} on {_prompts([example])}. "
                f"A reward is a finite number, or None to leave the sample out. {_RESUME}"
            )
        numbers.append(None if math.isnan(number) else number)
    return numbers


def _hung_on(variables: Sequence[Any], arguments: dict[str, Any], examples: Sequence[Example]) -> Sequence[Example]:
    """The example that a hung function was working on, told from its variables. Another call would hang again."""
    owners: dict[int, set[Example]] = {}
    for column in arguments.values():
        for value, example in zip(column if isinstance(column, list) else (), examples, strict=False):
            last = value[-1] if isinstance(value, list) and value else None
            for part in (value, last.get("content") if isinstance(last, dict) else None):
                if isinstance(part, str | list | dict) and part:
                    owners.setdefault(id(part), set()).add(example)
    for value in variables:
        if len({example.id for example in owners.get(id(value), ())}) == 1:
            return list(owners[id(value)])
    return ()


def _prompts(examples: Sequence[Example]) -> str:
    ids = list(dict.fromkeys(example.id for example in examples))
    prompt = examples[0].prompt
    # The end tells prompts apart: their start is often the same instructions or examples.
    text = str(prompt[-1].get("content") if isinstance(prompt, list) and prompt else prompt)
    shown = repr(text if len(text) <= 200 else "..." + text[-200:])
    if len(ids) == 1:
        return f"the prompt of row {ids[0]}, {shown}"
    rows = textwrap.shorten(", ".join(map(str, ids)), 80, placeholder=" ...")
    return f"the prompts of rows {rows} (the first is {shown})"
