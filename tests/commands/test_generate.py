"""`Generator` over a list, and `treadle generate` over a file."""

import pytest

import treadle
from treadle import InputError, notices
from treadle.cli.main import main
from treadle.commands import generate
from treadle.inference.sampling.sampler import Sampler

import tiny

PROMPTS = ["Name a river.", "Café?", "password=hunter2hunter2"]
GREEDY = {"temperature": 0, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def generator(llama):
    return treadle.Generator(llama, device="cpu", precision="float32")


def asked(text):
    return [{"role": "user", "content": text}]


def test_a_list_gives_what_its_prompts_give_alone_and_a_repeated_prompt_other_samples(generator):
    prompts = [PROMPTS[0], asked(PROMPTS[1])]
    assert generator(prompts, **GREEDY) == [generator(prompt, **GREEDY) for prompt in prompts]
    assert generator(PROMPTS, chat=True, **GREEDY) == generator(list(map(asked, PROMPTS)), **GREEDY)
    assert len(set(generator(["a"] * 3, max_new_tokens=9))) == 3 and generator([]) == []
    with pytest.raises(InputError, match="a string or a list of messages"):
        generator(["a", None])


def test_a_string_for_a_chat_model_earns_a_warning_unless_it_is_meant(generator):
    with notices.scope():
        generator("a", chat=False, **GREEDY)
        assert not notices.given()
        generator("a", **GREEDY)
        assert [notice.name for notice in notices.given()] == ["no_chat_template"]


def test_the_command_replies_to_rows_and_to_lines_in_order(llama, generator, tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": text, "answer": 7, "truncated": 1} for text in PROMPTS])
    (tmp_path / "lines.txt").write_bytes("\r\n\r\n".join(PROMPTS).encode("utf-8-sig"))
    command = ["generate", "--model", str(llama), "--temperature", "0", "--max_new_tokens", "6", "--device", "cpu"]
    for name in ("lines.txt", "rows.jsonl"):
        assert main([*command, "--data", str(tmp_path / name), "--to", str(tmp_path / "out.jsonl")]) == 0
        rows = tiny.read_jsonl(tmp_path / "out.jsonl")
        assert [row["prompt"] for row in rows] == list(map(asked, PROMPTS))
        assert [row["text"] for row in rows] == generator(PROMPTS, chat=True, **GREEDY)
    assert (rows[0]["answer"], rows[0]["data/truncated"]) == (7, 1)
    assert main([*command, "--data", str(tmp_path / "rows.jsonl")]) == 2
    for data, to in (("out.jsonl", "out.jsonl"), ("rows.jsonl", "lines.txt"), ("rows.jsonl", ".")):
        with pytest.raises(InputError, match="--to"):
            generator.write_replies(tmp_path / data, tmp_path / to)


def test_a_file_that_was_stopped_goes_on_where_it_was(generator, tmp_path, monkeypatch):
    rows, sample, calls = [{"prompt": text} for text in PROMPTS], Sampler.sample, []

    def interrupted(self, requests, sampling):
        calls.append(len(requests))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return sample(self, requests, sampling)

    whole = generator.write_replies(rows, tmp_path / "whole.jsonl", max_new_tokens=6)
    monkeypatch.setattr(generate, "_AT_ONCE", 2)
    monkeypatch.setattr(Sampler, "sample", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generator.write_replies(rows, tmp_path / "out.jsonl", max_new_tokens=6)
    with next(tmp_path.glob(".out*")).open("a") as partial:
        partial.write('{"torn')
    assert generator.write_replies(rows, tmp_path / "out.jsonl", max_new_tokens=6).read_text() == whole.read_text()
    assert calls == [2, 1, 1] and not list(tmp_path.glob(".out*"))
