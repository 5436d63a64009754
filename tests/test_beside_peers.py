"""benchmarks/beside_peers at its tiny scale: every row and each kind of set-up runs, and the sides do the same work."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.beside_peers import models, results, table, tiny_scale
from benchmarks.beside_peers.results import Record
from benchmarks.beside_peers.search import Search
from benchmarks.beside_peers.sides import peers_of, treadle_side
from benchmarks.beside_peers.trial import Side, Step, Trial, run_here, seconds_left
from benchmarks.beside_peers.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.wide
needs_trl = pytest.mark.skipif(not find_spec("trl"), reason="TRL is in the extra `bench`.")

# The first loss of these tasks depends on what is random: the samples, or a new head.
TASKS_WITH_RANDOM_LOSS = ("grpo", "distill", "reward")


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    files = tmp_path_factory.mktemp("beside-peers")
    data = tiny_scale.write_data(files / "data")

    def make(row):
        workload = tiny_scale.shrink(WORKLOADS[row])
        return models.make_job(workload, find_model=tiny_scale.tiny_model, data=data, files=files, llama_cpp=())

    return make


@pytest.fixture(scope="module")
def first_step(tmp_path_factory):
    """Return a function that runs a trial in this process, and returns its first step."""

    def run(side, job, setup):
        trial = Trial(side=side.name, setup=setup, batch_count=job.workload.batch_count)
        run_here(side, job, trial, tmp_path_factory.mktemp("trial"), pipe=SimpleNamespace(send=lambda trial: None))
        assert trial.is_finished, trial.note
        return trial.steps[0]

    return run


def runnable_peers(job):
    """Return the job's peers, apart from those whose programs are not installed with the extra `bench`."""
    missing = ["llama.cpp"]
    if not find_spec("fastapi"):
        missing.append("transformers serve")
    return [peer for peer in peers_of(job) if peer.name not in missing]


def assert_same_work(ours, theirs, workload, *, tolerance):
    compares_losses = theirs.loss is not None and workload.task not in TASKS_WITH_RANDOM_LOSS
    assert compares_losses or theirs.tokens
    if compares_losses:
        assert theirs.loss == pytest.approx(ours.loss, rel=tolerance)
    if theirs.tokens:
        assert theirs.tokens == ours.tokens


@needs_trl
@pytest.mark.parametrize("row", WORKLOADS)
def test_both_sides_of_a_row_do_the_same_work(row, job_of, first_step):
    job = job_of(row)
    ours = first_step(treadle_side.side(job), job, {})
    assert ours.flops or ours.bytes_read
    for peer in runnable_peers(job):
        # treadle may compute in bfloat16 here, as its default flags say.
        assert_same_work(ours, first_step(peer, job, peer.start), job.workload, tolerance=5e-3)


@needs_trl
@pytest.mark.parametrize(
    ("row", "change"),
    [
        ("sft", {"precision": "bfloat16"}),
        ("sft", {"defaults": True, "precision": "mixed", "micro_batch": 2}),
        ("sft", {"padding_free": True, "micro_batch": 2}),
        ("sft", {"attention": "eager", "pad_to": 32, "checkpointing": True}),
        ("sft", {"compile": True}),
        ("classify", {"precision": "mixed", "no_dropout": True, "attention": "eager", "pad_to": 4}),
        ("sft-experts", {"experts": "eager"}),
        ("sft-experts", {"experts": "grouped_mm"}),
        ("qlora", {"precision": "mixed"}),
        ("dpo", {"precomputed_reference": True}),
        ("kto", {"precomputed_reference": True, "micro_batch": 4}),
        ("grpo", {"cache": "static", "precision": "bfloat16"}),
        ("grpo", {"continuous_batching": True}),
        ("distill", {"cache": "static", "precision": "mixed"}),
        ("choices", {"precision": "mixed", "micro_batch": 2}),
        ("sample", {"continuous_batching": True}),
        ("generate-file", {"precision": "mixed", "cache": "static"}),
        ("generate-file", {"cache": "static", "compile": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else table.describe_setup(value),
)
def test_a_peers_set_up_leaves_its_work_as_it_is(row, change, job_of, first_step):
    job = job_of(row)
    [peer] = runnable_peers(job)
    plain = first_step(peer, job, peer.start)
    changed = first_step(peer, job, peer.start | change)
    assert_same_work(plain, changed, job.workload, tolerance=2e-2 if "precision" in change else 1e-5)
    assert changed.compiled == ("compile" in change)


def trial_of(seconds, *, compiled=(), **fields):
    steps = [Step(seconds=value, compiled=number in compiled) for number, value in enumerate(seconds)]
    return Trial(**{"side": "peer", "setup": {}, "batch_count": 3, "status": "running"} | fields, steps=steps)


def test_a_batch_that_compiled_is_timed_in_a_later_pass():
    assert trial_of([50, 2, 40, 9, 9, 4], compiled=(0, 2)).mean("seconds") == 3


def test_a_trial_is_judged_by_the_best_on_the_same_batches_and_never_while_it_may_be_compiling():
    best = trial_of([9, 10, 100])
    assert seconds_left(trial_of([9]), best) == pytest.approx(13.5)
    assert seconds_left(trial_of([9, 12]), best) == pytest.approx(131.5)
    assert seconds_left(trial_of([90, 80], compiled=(0, 1), setup={"compile": True}), best) is None
    assert seconds_left(trial_of([90, 14], compiled=(0,), setup={"compile": True}), best) == 0


def test_the_search_keeps_each_factors_winner_and_a_later_sitting_times_only_that_again():
    factors = [[{"precision": "mixed"}, {"precision": "float32"}], [{"size": 2}, {"size": 4}], [{"compile": True}]]
    side = Side(name="peer", run=None, start={"precision": "float32", "size": 1}, factors=factors)
    record = Record(workload="", sitting="first", machines=[])
    tried = []

    def run_trial(side, setup, best):
        tried.append(setup)
        status = "failed" if "compile" in setup else "finished"
        return trial_of([{1: 5, 2: 3, 4: 4}[setup["size"]]] * 3, setup=setup, status=status)

    search = Search(WORKLOADS["dpo"], record, run_trial=run_trial, save=lambda: None, emulates_bfloat16=True, skip=[])
    winner = {"precision": "float32", "size": 2}
    assert search.find_best(side).setup == winner
    assert tried[-1] == winner | {"compile": True}
    assert [trial.status for trial in record.peers] == ["skipped", "finished", "finished", "finished", "failed"]

    tried.clear()
    record.sitting = "second"
    search.time_again(side, search.find_best(side).setup)
    assert tried == [winner]


@needs_trl
def test_the_command_times_a_row_and_writes_it_into_the_marked_part_of_a_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before.\n\n{table.START}\nOld figures.\n{table.END}\n\nAfter.\n")
    command = [sys.executable, "-m", "benchmarks.beside_peers", "qlora", "--tiny", "--files", tmp_path, "--write", page]
    subprocess.run([*command, "--skip", "compile", "--without_kernels"], cwd=ROOT, check=True)

    stored = json.loads((tmp_path / "tiny/results.json").read_text())["qlora"]

    def timed_seconds(trials):
        return [trial["steps"][1]["seconds"] for trial in trials if trial["status"] == "finished"]

    before, _, _, after = timed_seconds(stored["ours"])
    ratio = min(timed_seconds(stored["peers"])) / ((before + after) / 2)
    text = page.read_text()
    assert f"**{ratio:.2f}**" in text
    assert "`--skip compile` left it out." in text and "float32 LoRA's" in text
    assert text.startswith("Before.") and text.endswith("After.\n") and "Old figures." not in text
    assert results.load(tmp_path / "tiny/results.json")["qlora"].is_complete
