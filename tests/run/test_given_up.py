"""A run that has given up compiled code resumes without it."""

from dataclasses import replace

import pytest

import treadle
from treadle.model import compiler
from treadle.model.preparing import prepare

import runs


@pytest.fixture
def compiled_calls(monkeypatch):
    """Stand in for a compiler that rounds differently, and whose fifth block fails."""

    def compile_badly(function):
        def block(module, hidden):
            if module not in blocks:
                blocks.append(module)
            if blocks.index(module) % 5 == 4:
                raise RuntimeError("no such kernel")
            return function(module, hidden) * (1 + 1e-4)

        return block

    blocks = []
    monkeypatch.setattr(compiler, "_compile", compile_badly)
    monkeypatch.setattr(prepare, "can_compile", lambda device: True)
    return blocks


def test_a_resume_after_giving_up_is_exact(llama, tmp_path, compiled_calls):
    options = runs.options(treadle.SFT, llama, tmp_path / "alone", steps=3, compile=True)
    treadle.train(options)
    compiled_calls.clear()
    treadle.train(replace(options, out=tmp_path / "resumed", stop_after=1))
    assert len(compiled_calls) == 5
    compiled_calls.clear()
    treadle.train(replace(options, out=tmp_path / "resumed"))
    assert compiled_calls == []
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "alone")
