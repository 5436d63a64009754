"""The time limit on users' code, and what happens to code that cannot be interrupted."""

import asyncio
import hashlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import treadle
from treadle import GRPO
from treadle.rollout import watchdog
from treadle.rollout.watchdog import TimedOut, TimeLimit

import runs

HOLDS_THE_GIL = "def work(): return sum(range(10**13))"
RETRIES_FOR_EVER = """
def work():
    while True:
        try:
            time.sleep(600)
        except:
            pass
"""


def call_in_a_process(definitions, *, seconds):
    """Return the finished process of a script that defines `work`, and calls it under an impatient watchdog."""
    script = (
        "import os, signal, time\n"
        "from treadle.rollout import watchdog\n"
        "watchdog._STUCK_SECONDS = 0.5\n"
        "watchdog._GRACE_SECONDS = 2\n"
        f"{definitions}\n"
        f"watchdog.call(work, watchdog.TimeLimit({seconds}), check_stop=lambda: None, stuck_message='It hangs.')"
    )
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)


def test_the_process_ends_with_its_stacks_after_a_hang_in_code_that_takes_no_signals():
    done = call_in_a_process(HOLDS_THE_GIL, seconds=0.05)
    assert done.returncode == 1 and "in work" in done.stderr


def test_a_function_that_catches_every_interruption_is_reported_and_the_process_ends():
    done = call_in_a_process(RETRIES_FOR_EVER, seconds=0.05)
    assert done.returncode == 1 and "It hangs. It cannot be interrupted" in done.stderr and "in work" in done.stderr


def test_a_signal_that_the_program_handles_without_stopping_does_not_end_the_process():
    definitions = (
        "signal.signal(signal.SIGTERM, lambda *_: None)\n"
        "def work(): os.kill(os.getpid(), signal.SIGTERM); time.sleep(1.5); print('returned')"
    )
    done = call_in_a_process(definitions, seconds=60)
    assert (done.returncode, done.stdout) == (0, "returned\n")


def stuck_at_the_second_step(completion_ids, trainer_state, **columns):
    """In a child process, ask for a stop, and then stay in compiled code that takes no signals."""
    if trainer_state.global_step == 1 and multiprocessing.parent_process():
        watchdog._STUCK_SECONDS = 0.5
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2 * 10**9)
    return runs.high_tokens(completion_ids)


def test_sigterm_ends_a_run_whose_reward_is_stuck_in_compiled_code_and_the_resume_loses_nothing(llama, tmp_path):
    stopped, alone = (
        runs.options(GRPO, llama, tmp_path / name, steps=3, reward=stuck_at_the_second_step) for name in "ab"
    )
    assert runs.in_process(treadle.train, stopped) == 143
    assert "could not be interrupted after SIGTERM" in (stopped.out / "run.log").read_text()
    treadle.train(stopped)
    treadle.train(alone)
    runs.assert_same_run(stopped.out, alone.out)


def test_a_late_async_function_is_cancelled():
    unwound = []

    async def waits():
        try:
            await asyncio.Event().wait()
        finally:
            unwound.append(True)

    with pytest.raises(TimedOut, match=r"no answer within 0\.5 s"):
        asyncio.run(watchdog.call_async(waits, TimeLimit(0.5)))
    assert unwound == [True]


def test_a_functions_own_timeout_error_is_not_taken_for_the_time_limit():
    def times_out():
        raise TimeoutError("its own")

    with pytest.raises(TimeoutError, match="its own"):
        asyncio.run(watchdog.call_async(times_out, TimeLimit(60)))


def test_the_time_during_a_pause_does_not_count():
    async def main():
        limit = TimeLimit(0.01)
        with limit.paused():
            return await watchdog.call_async(lambda: time.sleep(0.1) or "returned", limit)

    assert asyncio.run(main()) == "returned"
