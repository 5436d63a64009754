"""`Generator` over a list, and `treadle generate` over a file."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from treadle import InputError
from treadle.cli.main import main
from treadle.commands.replies import writing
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


def test_a_string_is_a_users_message_unless_plain_text_is_asked_for(llama, generator):
    assert generator("a", **GREEDY) == generator(asked("a"), **GREEDY)
    continued = AutoModelForCausalLM.from_pretrained(llama).generate(torch.tensor([[97]]), max_new_tokens=6)
    assert generator("a", chat=False, **GREEDY) == tiny.tokenizer().decode(continued[0, 1:])


def test_the_constructors_settings_are_the_defaults_of_every_call(llama, generator, tmp_path):
    settings = {"max_new_tokens": 4, "seed": 3, "system": "Be brief."}
    brief = treadle.Generator(llama, device="cpu", precision="float32", **settings)
    messages = [{"role": "system", "content": "Be brief."}, *asked("a")]
    assert brief("a") == generator(messages, max_new_tokens=4, seed=3) != generator("a", max_new_tokens=4, seed=3)
    pieces = []
    assert brief("a", on_text=pieces.append) == "".join(pieces)
    assert brief("a", max_new_tokens=9) == generator(messages, max_new_tokens=9, seed=3)
    (row,) = tiny.read_jsonl(brief.write_replies([{"prompt": "a"}], tmp_path / "out.jsonl"))
    assert row["text"] == brief("a")


def test_flags_that_would_have_no_effect_are_refused_at_once(llama, capsys):
    flags = ["--top_k", "3", "--top_p", "0.5", "--system", "Hi", "--data.encoding", "cp1252", "--data.fetch_images"]
    assert main(["generate", "--model", llama, "--prompt", "a", "--temperature", "0", "--chat", "false", *flags]) == 2
    message = capsys.readouterr().err
    assert all(flag in message for flag in flags if flag.startswith("--"))


def test_serve_refuses_its_bad_flags_before_it_listens(llama):
    for settings in ({"api_key": ""}, {"max_new_tokens": 0}, {"template_kwargs": {"enable_thinking": False}}):
        with pytest.raises(InputError, match=f"--{next(iter(settings))}"):
            treadle.serve(llama, port=0, device="cpu", **settings)


def test_a_model_without_a_template_takes_one_from_its_flag(generator, tmp_path, capsys):
    model = tiny.save(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    command = ["generate", "--model", model, "--prompt", "a", "--temperature", "0", "--max_new_tokens", "6"]
    command += ["--device", "cpu", "--precision", "float32"]
    assert main([*command, "--system", "Be brief."]) == 2
    assert "--data.template" in capsys.readouterr().err
    assert main([*command, "--data.template", tiny.CHATML]) == 0
    assert capsys.readouterr().out == generator("a", **GREEDY) + "\n"


def test_the_flags_that_a_refused_file_advises_settle_it(llama, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n{"prompt": "%s"}\n' % ("b" * 600))
    command = ["generate", "--model", llama, "--max_new_tokens", "2", "--device", "cpu"]
    command += ["--data", str(tmp_path / "rows.jsonl"), "--to", str(tmp_path / "out.jsonl")]
    for flag, value in (("--data.skip_bad_rows", "true"), ("--data.overlong", "cut")):
        assert main(command) == 2
        assert flag in capsys.readouterr().err
        command += [flag, value]
    assert main(command) == 0
    assert [row["prompt_id"] for row in tiny.read_jsonl(tmp_path / "out.jsonl")] == [0, 2]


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

    def interrupted(self, requests, sampling, on_completion):
        calls.append(len(requests))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return sample(self, requests, sampling)

    whole = generator.write_replies(rows, tmp_path / "whole.jsonl", max_new_tokens=6)
    monkeypatch.setattr(writing, "_AT_ONCE", 2)
    monkeypatch.setattr(Sampler, "sample", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generator.write_replies(rows, tmp_path / "out.jsonl", max_new_tokens=6)
    with next(tmp_path.glob(".out*.partial")).open("a") as partial:
        partial.write('{"torn')
    assert generator.write_replies(rows, tmp_path / "out.jsonl", max_new_tokens=6).read_text() == whole.read_text()
    assert calls == [2, 1, 1] and not list(tmp_path.glob(".out*"))
