"""Reward functions: the calling convention, weights, and what happens when one goes wrong."""

import asyncio
import copy
import functools
import math
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from treadle.data.sample import Example
from treadle.errors import InputError, Stopped, TreadleError
from treadle.loop.state import State
from treadle.rollout import watchdog
from treadle.rollout.rewards.combined import Rewards
from treadle.rollout.user_code import UserFiles

FIRST = Example(4, (), "One and one?", {"answer": "two", "tags": ["easy"]})
SECOND = Example(9, (), "Two and one?", {"answer": "three", "tags": ["hard"]})
EXAMPLES = [FIRST, FIRST, SECOND]
TEXTS = ["two", "ten", "three"]


def build(spec, timeout=20, **options):
    return Rewards(spec, UserFiles(), timeout=timeout, device="cpu", **options)


def score(rewards, examples=EXAMPLES, state=None):
    rewards = rewards if isinstance(rewards, Rewards) else build(rewards)
    turns = [[{"role": "assistant", "content": text}] for text in TEXTS[: len(examples)]]
    return rewards.score(examples, turns, [[*text.encode(), 258] for text in TEXTS[: len(examples)]], state or State())


def test_a_function_gets_trls_keywords():
    seen = {}
    scored = score(lambda **arguments: seen.update(arguments) or [1, 0, 1], state=State(max_steps=50, step=7, epochs=2))
    assert seen["completions"] == TEXTS
    assert seen["prompts"] == ["One and one?", "One and one?", "Two and one?"]
    assert seen["completion_ids"][0] == [*b"two", 258]
    assert seen["answer"] == ["two", "two", "three"]
    state = seen["trainer_state"]
    assert (state.global_step, state.max_steps, state.epoch) == (7, 50, 2)
    assert scored.by_function == {"lambda": [1.0, 0.0, 1.0]}


def test_completions_are_messages_where_prompts_are_and_a_missing_cell_is_none():
    seen = {}
    chat = Example(0, (), [{"role": "user", "content": "Hi"}], {"level": 3})
    score(lambda completions, level: seen.update(replies=completions, level=level) or [0, 0], [chat, FIRST])
    assert seen == {"replies": [[{"role": "assistant", "content": "two"}], "ten"], "level": [3, None]}


def test_weights_sum_over_the_functions_that_gave_a_value():
    def constant(values, **unused):
        return values

    first = functools.partial(constant, values=[1.0, None, None])
    second = functools.partial(constant, values=np.array([2.0, 3.0, math.nan]))
    scored = score([first, {"name": second, "weight": -0.5}])
    assert scored.rewards == [0.0, -1.5, None]
    assert scored.by_function == {"constant": [1.0, None, None], "constant_2": [2.0, 3.0, None]}


@pytest.mark.parametrize("values", [(True, 0, np.float32(2)), torch.tensor([1, 0, 2]), iter([1, 0, 2])])
def test_any_sequence_of_numbers_will_do(values):
    assert score(lambda: values).rewards == [1.0, 0.0, 2.0]


def test_logged_metrics_are_averaged_and_extras_have_a_value_for_each_completion(caplog):
    def logs(completions, log_metric, log_extra):
        for text in completions:
            log_metric("letters", len(text))
        log_extra("size", np.array([3, 3, 5]))
        log_extra("short", [1])
        return [None] * 3

    rewards = build(logs)
    for _ in range(2):
        scored = score(rewards)
        assert (scored.metrics, repr(scored.extras)) == ({"letters": 11 / 3}, "{'size': [3, 3, 5]}")
    assert len(caplog.messages) == 2 and "No reward gave" in caplog.text and "'short'" in caplog.text


def test_a_function_that_changes_its_arguments_harms_nothing():
    chat = Example(0, (), [{"role": "user", "content": "Hi"}], {"answer": "two", "tags": ["easy"]})
    before = copy.deepcopy(chat)
    turns, tokens = [{"role": "assistant", "content": "two"}], list(b"two")

    def vandal(prompts, completions, completion_ids, tags, answer):
        prompts[0][0]["content"] = completions[0][0]["content"] = answer[0] = "gone"
        completion_ids[0].clear()
        tags[0].clear()
        return [0]

    assert build([vandal, "exact"]).score([chat], [turns], [tokens], State()).rewards == [1.0]
    assert (chat.prompt, chat.columns, tokens) == (before.prompt, before.columns, list(b"two"))


def test_async_functions_run_together_on_one_loop_for_all_steps():
    barrier, loops = asyncio.Barrier(2), set()

    class Judge:
        async def __call__(self, completions, **unused):
            loops.add(asyncio.get_running_loop())
            await barrier.wait()
            return [len(text) for text in completions]

    rewards = build([Judge(), "exact", Judge()])
    for _ in range(2):
        assert score(rewards).rewards == [7.0, 6.0, 11.0]
    assert len(loops) == 1


def test_rewards_work_in_a_notebooks_event_loop_and_off_the_main_thread():
    async def ones(completions):
        return [1] * len(completions)

    async def cell():
        return score([ones, "exact"]).rewards

    assert asyncio.run(cell()) == [2.0, 1.0, 2.0]
    release = threading.Event()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(score, [ones, "exact"]).result().rewards == [2.0, 1.0, 2.0]
        with pytest.raises(TreadleError, match="did not return within"):
            pool.submit(score, build(lambda: release.wait(), timeout=0.05)).result()
    release.set()


def test_a_function_may_use_signal_alarm():
    def ring(*unused):
        raise TimeoutError

    def alarmed(completions):
        before = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            time.sleep(30)
        except TimeoutError:
            return [1] * len(completions)
        finally:
            signal.signal(signal.SIGALRM, before)

    assert score(alarmed).rewards == [1.0] * 3


def test_functions_of_one_file_share_it_and_it_may_import_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "reward_constants.py").write_text("BONUS = 5\n")
    (tmp_path / "random.py").write_text(
        "import random, reward_constants\n"
        "calls = []\n"
        "def first(completions, **kw):\n"
        "    calls.append(random.Random(0))\n"
        "    return [reward_constants.BONUS] * len(completions)\n"
        "def second(completions, **kw): return [len(calls)] * len(completions)\n"
    )
    scored = score([f"{tmp_path}/random.py:first", {"name": f"{tmp_path}/random.py:second", "weight": 2}])
    assert scored.rewards == [7.0] * 3
    assert list(scored.by_function) == ["first", "second"]


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(("fault", "shown"), [("json.loads('{')", "JSONDecodeError"), ("sys.exit(3)", "SystemExit: 3")])
def test_a_raise_names_the_function_its_line_and_the_prompt(tmp_path, prefix, fault, shown):
    path = tmp_path / "judge.py"
    path.write_text(
        f"import json, sys\n{prefix}def picky(answer):\n    return [{fault} if a == 'three' else 0 for a in answer]"
    )
    with pytest.raises(TreadleError, match=rf"picky raised {shown}.*judge.py, line 3\).* row 9, 'Two and one\?'"):
        score(["exact", f"{path}:picky"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda answer: [1 for a in answer if a == "two"], "2 rewards for 3 completions, on the prompt of row 9, 'Two"),
        (lambda answer: [1, 1][: len(answer)], r"2 rewards for 3 .* rows 4, 9 \(the first is 'One and one"),
        (lambda: None, "returned None and not a list.* row 4"),
        (lambda: 1.0, "returned 1.0 and not a list"),
        (lambda: "abc", "returned 'abc' and not a list"),
        (lambda: [0, 0, -math.inf], "returned -inf on the prompt of row 9"),
        (lambda: [0, "1", 0], "returned '1' on the prompt of row 4"),
        (lambda: [0, 0, [1]], r"returned \[1\] on"),
        (lambda: np.ones((3, 2)), "returned array"),
    ],
)
def test_a_wrong_result_stops_the_run(function, message):
    with pytest.raises(TreadleError, match=f"reward function lambda .*{message}") as raised:
        score(function)
    assert not isinstance(raised.value, InputError)


def sleeps(completions):
    return [time.sleep(600 * (text == "three")) for text in completions]


def backtracks(completions):
    return [text == "three" and re.match(r"(a+)+$", "a" * 64 + "b") for text in completions]


def swallows(completions):
    for text in completions:
        try:  # noqa: SIM105
            time.sleep(600 * (text == "three"))
        except BaseException:
            pass
    return [0] * len(completions)


async def blocks_the_loop(completions):
    return sleeps(completions)


@pytest.mark.parametrize("function", [sleeps, backtracks, swallows, blocks_the_loop])
def test_a_hang_names_the_function_and_the_prompt(function):
    with pytest.raises(TreadleError, match=rf"{function.__name__} did not return .*test_rewards.py.* row 9, 'Two and"):
        score(build(function, timeout=0.15))
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_an_async_function_that_waits_for_ever_is_cancelled():
    unwound = []

    async def waits(completions):
        try:
            await asyncio.Event().wait()
        finally:
            unwound.append(True)

    with pytest.raises(TreadleError, match=r"waits did not return .* rows 4, 9"):
        score(build(waits, timeout=0.15))
    assert unwound == [True]


def test_a_stop_does_not_wait_for_a_slow_function():
    asked = []

    def check_stop():
        if asked:
            raise Stopped

    with pytest.raises(Stopped):
        score(build(lambda: asked.append(True) or time.sleep(600), timeout=math.inf, check_stop=check_stop))


@pytest.mark.parametrize("result", [lambda: [0.0], lambda: 1 / 0])
def test_what_a_function_gives_once_a_stop_is_asked_for_is_not_used(result):
    """The same signal may have ended a subprocess that it was waiting for."""
    asked = []

    def check_stop():
        if asked:
            raise Stopped

    with pytest.raises(Stopped):
        score(build(lambda: asked.append(True) or result(), check_stop=check_stop), [FIRST])


def test_a_dotted_path_names_the_answer_and_the_result_keeps_it():
    examples = [Example(0, (), "?", {"info": {"gold": gold}, "answer": "no"}) for gold in ("two", "six")]
    rewards = build("exact:info.gold")
    rewards.check(examples[0])
    assert (score(rewards, examples).rewards, score(rewards, examples).answers) == ([1, 0], ["two", "six"])
    with pytest.raises(InputError, match=r"column 'info\.god'"):
        build("exact:info.god").check(examples[0])


def test_a_hang_in_compiled_code_is_reported_with_the_function_the_rows_and_the_flag(monkeypatch):
    monkeypatch.setattr(watchdog, "_STUCK_SECONDS", 0)
    messages, reported = [], threading.Event()

    def report(form, *values):
        messages.append(form % values)
        reported.set()

    def deaf(completions):
        """Like compiled code, it takes no signals while it waits."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM])
        try:
            reported.wait()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    monkeypatch.setattr(watchdog.logger, "error", report)
    with pytest.raises(TreadleError, match="deaf did not return"):
        score(build(deaf, timeout=0.05))
    (message,) = messages
    assert re.search(r"deaf did not return .* rows 4, 9 .*--rollout.reward_timeout.* process will be ended", message)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (None, "No reward is given"),
        ([], "No reward is given"),
        ("", "not a built-in"),
        ("exakt", r"not a built-in.* exact\[:COLUMN\]"),
        ([["exact"]], "An item is"),
        ({"name": "exact", "wieght": 2}, "weight: 0.5"),
        ({"weight": 2}, "name: REWARD"),
        ({"name": "exact", "weight": "much"}, "finite number"),
        ({"name": "exact", "weight": math.nan}, "finite number"),
        ("regex", "needs a pattern"),
        ("regex:(", "not a regular expression"),
        ("absent.py:f", "no file absent.py"),
        ("good.py", "Name a function.* It defines: f"),
        ("good.py:g", "no function 'g'. It defines: f"),
        ("syntax.py:f", "SyntaxError.*line 2"),
        ("imports.py:f", "No module named 'not_installed'.*imports.py, line 1"),
        (lambda completions, /: [], "positional-only"),
        (".", "has no config.json"),
    ],
)
def test_a_bad_spec_is_refused(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "good.py").write_text("from math import sqrt\ndef f(completions): ...")
    (tmp_path / "syntax.py").write_text("\ndef f(:")
    (tmp_path / "imports.py").write_text("import not_installed")
    with pytest.raises(InputError, match=message):
        build(spec)


def test_a_column_that_the_data_lacks_is_refused_before_training():
    build(["exact", "number:tags", lambda prompts, completions, answer, level=1, **columns: []]).check(FIRST)
    with pytest.raises(InputError, match=r"column 'solution', which row 4 .* answer, tags"):
        build(lambda completions, solution, **columns: []).check(FIRST)
    with pytest.raises(InputError, match=r"column 'gold'.* number:COLUMN"):
        build("number:gold").check(FIRST)


def test_a_function_that_takes_messages_for_text_is_told_where_the_text_is():
    chat = Example(0, (), [{"role": "user", "content": "One and one?"}], {})
    with pytest.raises(TreadleError, match=r'is a list of messages, .* completion\[0\]\["content"\]'):
        score(lambda completions: [float("two" in text.lower()) for text in completions], [chat])
