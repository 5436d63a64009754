"""Runs each test in a fork of its own, since a process can change neither its card nor its mode back."""

import multiprocessing
import os
import traceback

import pytest
import transformers

from tests.null_gpu import card

SECONDS = 900  # for one test

if card.is_loaded():  # imported here once for all forks; none of them may touch CUDA
    import torch._dynamo  # noqa: F401

    import treadle.run.language  # noqa: F401
else:
    collect_ignore_glob = ["test_*.py"]


def run_in_fork(test, pipe):
    marker = test.get_closest_marker("card") or pytest.mark.card("h100").mark
    card.insert(*marker.args, **marker.kwargs)
    try:
        transformers.logging.disable_progress_bar()
        test.obj(**{name: test.funcargs[name] for name in test._fixtureinfo.argnames})
    except BaseException:
        pipe.send(traceback.format_exc())
    else:
        pipe.send(None)
    os._exit(0)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_in_fork, args=(pyfuncitem, theirs))
    process.start()
    theirs.close()
    try:
        failure = ours.recv() if ours.poll(SECONDS) else f"The test did not end within {SECONDS} seconds."
    except EOFError:
        process.join()
        failure = f"The test's process ended with status {process.exitcode}."
    finally:
        process.kill()
        process.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
