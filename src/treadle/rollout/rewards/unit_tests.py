"""The reward `tests`: the share of a row's tests that the reply's Python passes, in a sandbox."""

import json
import math
import textwrap
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

from treadle.data.formats.messages import Message
from treadle.data.sample import Example
from treadle.errors import InputError
from treadle.rollout.rewards.asserts import Asserts, UnreadableTests
from treadle.rollout.rewards.function import RewardFunction
from treadle.rollout.rewards.items import TESTS
from treadle.rollout.rewards.python_code import defines, python_in
from treadle.rollout.rewards.row_tests import SPLIT_TEST_COLUMNS, TEST_COLUMNS, Case, read_tests
from treadle.rollout.sandbox.inside.statuses import NOT_PYTHON
from treadle.rollout.sandbox.options import SandboxOptions
from treadle.rollout.sandbox.process import Output, Program
from treadle.rollout.sandbox.sandbox import Sandbox, Usage

_TOLERANCE = 1e-6  # for printed numbers whose expected value has a decimal point, as programming contests have it
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class _Verdict:
    """The share of the tests that a reply has passed, and what went wrong first."""

    share: float
    failure: str


def unit_test_reward(column: str, limits: SandboxOptions) -> RewardFunction:
    """Build the reward for the tests in `column`, or in the usual columns if that is empty."""
    sandbox = Sandbox(limits, needed_by="--reward tests")

    def check_row(example: Example) -> None:
        try:
            read_tests(example.columns, column, _last_text(example.prompt or ""))
        except UnreadableTests as error:
            raise InputError(
                f"The tests of row {example.id} of the data cannot be read: {error}. Fix or remove the row. "
                "docs/guides/unit-tests.md shows the forms that tests may have."
            ) from error

    def reward(
        prompts: list[str | list[Message]],
        completions: list[str | list[Message]],
        log_extra: Callable[[str, list[str]], None],
        **arguments: object,
    ) -> list[float]:
        jobs = []
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in arguments.items() if isinstance(values, list)}
            tests = read_tests(row, column, _last_text(prompts[index]))
            jobs.append((_last_text(completion), tests))
        verdicts = _grade_all(sandbox, jobs)
        log_extra(f"reason/{column or TESTS}", [verdict.failure for verdict in verdicts])
        return [verdict.share for verdict in verdicts]

    columns: tuple[str, ...] = (*TEST_COLUMNS, *SPLIT_TEST_COLUMNS)
    if column:
        columns = (column,)
    return RewardFunction(
        name=TESTS,
        call=reward,
        required_columns=(columns,),
        missing_column_advice="Name the tests' column, as in --reward tests:COLUMN.",
        check_row=check_row,
    )


def _last_text(value: str | Sequence[Mapping[str, object]]) -> str:
    if isinstance(value, str):
        return value
    return str(value[-1].get("content") or "")


def _grade_all(sandbox: Sandbox, jobs: Sequence[tuple[str, Asserts | list[Case]]]) -> list[_Verdict]:
    """Grade replies side by side. If this is interrupted, it ends their programs before it raises."""
    cancelled = threading.Event()
    pool = sandbox.thread_pool()
    try:
        futures = [pool.submit(_grade, sandbox, reply, tests, Usage(cancelled)) for reply, tests in jobs]
        return [future.result() for future in futures]
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def _grade(sandbox: Sandbox, reply: str, tests: Asserts | list[Case], usage: Usage) -> _Verdict:
    if isinstance(tests, Asserts):
        return _grade_asserts(sandbox, _solution_code(reply, tests), tests, usage)
    return _grade_cases(sandbox, textwrap.dedent(python_in(reply)), tests, usage)


def _solution_code(reply: str, tests: Asserts) -> str:
    """Return the reply's Python, after any that the prompt gives. The reply may be just the function's body."""
    code = python_in(reply, tests.reply_names)
    if not tests.given_code:
        return textwrap.dedent(code)
    is_whole = any(defines(code, name) for name in tests.reply_names)
    if is_whole and "from __future__" in code:  # Such an import must come first.
        return code
    return tests.given_code + code


def _grade_asserts(sandbox: Sandbox, code: str, tests: Asserts, usage: Usage) -> _Verdict:
    programs = [Program(role="solution", code=code), Program(role="tester", code=json.dumps(asdict(tests)))]
    outcome = sandbox.run(programs, usage)
    if outcome.passed_limit:
        return _Verdict(0.0, sandbox.describe(outcome.passed_limit))
    solution, tester = outcome.outputs
    if not tester.stdout:
        return _Verdict(0.0, f"The tests did not finish. {_describe_exit(tester)}")
    verdict = json.loads(tester.stdout)
    failure = verdict["failure"]
    if verdict["passed"] < tests.count and not failure:
        failure = _describe_exit(solution)
    return _Verdict(verdict["passed"] / tests.count, failure)


def _grade_cases(sandbox: Sandbox, code: str, cases: Sequence[Case], usage: Usage) -> _Verdict:
    """Run the program once for each case. The expected output never enters the sandbox."""
    failures = []
    for number, case in enumerate(cases, start=1):
        outcome = sandbox.run([Program(code=code, stdin=case.stdin)], usage)
        if outcome.passed_limit:
            return _Verdict(0.0, sandbox.describe(outcome.passed_limit))
        (output,) = outcome.outputs
        if output.status == NOT_PYTHON:  # The other cases would fare no better.
            return _Verdict(0.0, _describe_exit(output))
        if output.status != 0:
            failures.append(f"Test {number}: {_describe_exit(output)}")
        elif not _same_output(output.stdout, case.stdout):
            failures.append(f"Test {number}: The code printed {output.stdout!r:.80} and not {case.stdout!r:.80}.")
    passed = len(cases) - len(failures)
    return _Verdict(passed / len(cases), next(iter(failures), ""))


def _describe_exit(output: Output) -> str:
    lines = output.stderr.strip().splitlines()
    if output.status != 0 and lines:
        return lines[-1][:_SHOWN_CHARACTERS]
    return f"The code exited early, with status {output.status}."


def _same_output(printed: str, expected: str) -> bool:
    """Compare word by word, so that the amount and kind of white space does not matter."""
    printed_words = printed.split()
    expected_words = expected.split()
    return len(printed_words) == len(expected_words) and all(map(_same_word, printed_words, expected_words))


def _same_word(printed: str, expected: str) -> bool:
    if printed == expected:
        return True
    try:
        return "." in expected and math.isclose(float(printed), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except ValueError:
        return False
