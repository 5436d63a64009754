import enum
import errno
import hashlib
import json
import pickle
import shutil
import threading
from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING

import treadle
from treadle import SFT, InputError, SaveOptions, TreadleError
from treadle.checkpoint.encoding import decode, encode
from treadle.checkpoint.format import Checkpoint, Snapshot
from treadle.checkpoint.store import Store

import runs

leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.text("a/$~", max_size=2) | st.integers()
states = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner), max_leaves=8
)


@given(states)
def test_saving_then_loading_plain_state_is_the_identity(state):
    assert repr(decode(json.loads(json.dumps(encode(state, {}))), {}.get)) == repr(state)


def test_saving_then_loading_tensors_and_arrays_is_the_identity(tmp_path):
    state = {
        "a/b": torch.arange(6).view(2, 3).T,
        "a": {"b": torch.tensor(1.5, dtype=torch.bfloat16), 3: [torch.empty(0), torch.tensor([True])]},
        "numpy": (np.arange(4, dtype=np.uint32).reshape(2, 2).T, np.float32(0.1), deque([1], 3), float("inf")),
    }
    Snapshot.of({}, state, copy=False).write(tmp_path / "done", tmp_path / "scratch")
    assert repr(Checkpoint(tmp_path / "done").read()) == repr(state)


@pytest.fixture
def stopped(llama, tmp_path):
    """The options of a run of 5 steps, which has stopped with checkpoints of steps 1, 2 and 3."""
    options = runs.options(SFT, llama, tmp_path / "run", steps=5, save={"every_steps": 1})
    treadle.train(replace(options, stop_after=3))
    return options


def path(options, step):
    return Store(options.out).path(step)


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_any_damage_to_any_file_is_noticed(stopped, tmp_path):
    for name in (file.name for file in path(stopped, 3).iterdir()):
        for number, harm in enumerate((flip, Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:20]))):
            copy = shutil.copytree(path(stopped, 3), tmp_path / f"{name}{number}")
            assert Checkpoint(copy).damage() is None
            harm(copy / name)
            assert Checkpoint(copy).damage()


def test_a_damaged_newest_checkpoint_is_named_and_set_aside_and_a_half_written_one_blocks_nothing(stopped, tmp_path):
    flip(next(path(stopped, 3).glob("*.distcp")))
    shutil.copytree(path(stopped, 2), stopped.out / "checkpoints" / ".writing-00000004")
    treadle.train(stopped)
    treadle.train(replace(stopped, out=tmp_path / "alone"))
    runs.assert_same_run(stopped.out, tmp_path / "alone")
    assert "step-00000003 is damaged" in runs.events(stopped.out, "damaged_checkpoint")[0]["message"]
    names = sorted(each.name for each in (stopped.out / "checkpoints").iterdir())
    assert names == ["damaged-00000003", "step-00000003", "step-00000004", "step-00000005"]


def test_with_no_usable_checkpoint_the_run_refuses_every_time_and_loses_nothing(stopped):
    for step in (1, 2, 3):
        flip(path(stopped, step) / "state.json")
    for _ in range(2):
        with pytest.raises(InputError, match=r"No checkpoint.*step-00000003: state.json"):
            treadle.train(stopped)
    shutil.rmtree(stopped.out / "checkpoints")
    with pytest.raises(InputError, match="are gone"):
        treadle.train(stopped)
    assert len(runs.rows(stopped.out)) == 3


def test_a_later_format_is_refused_and_not_taken_for_damage(stopped):
    (path(stopped, 3) / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        treadle.train(stopped)
    assert runs.saved_steps(stopped.out) == [1, 2, 3]


def test_loading_runs_no_code_from_a_checkpoint(stopped, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = path(stopped, 3)
    (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][".metadata"] = hashlib.sha256((folder / ".metadata").read_bytes()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="asks to run"):
        treadle.train(stopped)
    assert not (tmp_path / "ran").exists()


class ByGetattr(pickle.Pickler):
    """Pickles an enum's member as Python 3.11.2 does, which is Debian 12's."""

    def reducer_override(self, value):
        return (getattr, (type(value), value.name)) if isinstance(value, enum.Enum) else NotImplemented


def test_an_index_that_was_written_by_debians_python_is_read(tmp_path):
    Snapshot.of({}, {"a": torch.arange(3)}, copy=False).write(tmp_path / "done", tmp_path / "scratch")
    index = tmp_path / "done" / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    with index.open("wb") as file:
        ByGetattr(file).dump(metadata)
    assert b"getattr" in index.read_bytes()
    assert Checkpoint(tmp_path / "done").read()["a"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("owner", [torch.Size, _MEM_FORMAT_ENCODING])
def test_an_index_can_read_no_attribute_but_an_enums_member(tmp_path, owner):
    class Payload:
        def __reduce__(self):
            return getattr, (owner, "__subclasses__")

    Snapshot.of({}, {"a": torch.arange(3)}, copy=False).write(tmp_path / "done", tmp_path / "scratch")
    (tmp_path / "done" / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match="asks to read the attribute __subclasses__"):
        Checkpoint(tmp_path / "done").read()


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_is_one_clear_error_and_prunes_nothing(stopped, monkeypatch, background):
    def full(self, file, mode):
        if "w" in mode:
            raise OSError(errno.ENOSPC, "No space left on device")
        return Path(file).open(mode)

    options = replace(stopped, save=SaveOptions(every_steps=1, keep=1, background=background))
    with monkeypatch.context() as patch:
        patch.setattr(FileSystem, "create_stream", full)
        with pytest.raises(TreadleError, match=r"No space left on device.*Earlier checkpoints are intact"):
            treadle.train(options)
    assert [Checkpoint(each).damage() for each in (stopped.out / "checkpoints").iterdir()] == [None] * 3
    assert treadle.train(options).finished and runs.saved_steps(stopped.out) == [5]


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_own_step(llama, tmp_path, monkeypatch):
    options = runs.options(SFT, llama, tmp_path / "run", steps=5, save={"every_steps": 3})
    treadle.train(replace(options, out=tmp_path / "blocking", stop_after=3))
    later, write = threading.Event(), Snapshot.write
    monkeypatch.setattr(Snapshot, "write", lambda *args: write(*args) if later.wait(60) else pytest.fail("it blocked"))

    class Release(treadle.Callback):
        def after_step(self, state, result):
            if state.step == 5:
                later.set()

    treadle.train(options, callbacks=[Release()])
    ours, theirs = (Checkpoint(Store(out).path(3)).read("engine") for out in (options.out, tmp_path / "blocking"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_pruning_goes_by_number_and_spares_what_treadle_did_not_write(tmp_path):
    store = Store(tmp_path)
    for step in (5, 900, 1000, 99_999_999, 100_000_000):
        store.write(step, Snapshot.of({}, {"weight": torch.ones(1)}, copy=False))
    (store.path(5) / "notes.txt").write_text("mine")
    (store.folder / "step-best").mkdir()
    store.prune(1, spared={900})
    assert store.steps() == [5, 900, 100_000_000] and (store.folder / "step-best").exists()


def test_the_best_checkpoint_is_kept_across_a_restart_and_can_be_exported(llama, tmp_path):
    save = {"keep": 1, "best": "eval/loss", "best_mode": "max"}  # the worst, so that it is an early one
    options = runs.options(
        SFT, llama, tmp_path / "run", steps=6, save=save, eval={"every_steps": 1}, data={"valid": runs.chats()}
    )
    treadle.train(replace(options, stop_after=3))
    treadle.train(options)
    losses = runs.column(options.out, "eval/loss")
    assert max(losses) == losses[0] and runs.saved_steps(options.out) == [1, 6]
    best = treadle.export(options.out, tmp_path / "best", best=True)
    assert treadle.evaluate(replace(options, model=best))["eval/loss"] == pytest.approx(losses[0])


def test_a_second_run_in_a_live_runs_folder_is_refused(stopped):
    class Intruder(treadle.Callback):
        def after_step(self, state, result):
            with pytest.raises(InputError, match="Another run is using"):
                treadle.train(stopped)
            self.tried = True

    intruder = Intruder()
    assert treadle.train(stopped, callbacks=[intruder]).finished and intruder.tried


def test_a_folder_that_is_not_a_run_is_never_overwritten(llama, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match="holds model, but is not a treadle run"):
        treadle.train(runs.options(SFT, llama, tmp_path, steps=1))
    (tmp_path / "model").rmdir()
    treadle.train(runs.options(SFT, llama, tmp_path, steps=1))
    assert (tmp_path / "notes.txt").read_text() == "mine"
