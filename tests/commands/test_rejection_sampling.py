"""`treadle generate` with --samples, --reward and --keep, and the tasks that read what it writes."""

import json
from itertools import combinations
from statistics import fmean

import pytest
from PIL import Image

import treadle
from treadle import InputError, TreadleError
from treadle.cli.main import main
from treadle.commands.replies import writing
from treadle.commands.replies.file import claimed
from treadle.data.corpus import open_corpus
from treadle.inference.requests import Completion
from treadle.inference.sampling.sampler import Sampler
from treadle.rollout.metrics import pass_at_k

import runs
import tiny
import tiny_vision
from mock_judge import MockJudge, score_of

CPU = {"device": "cpu", "precision": "float32"}
ROWS = [{"question": f"What is {number}?", "answer": f"It is a number. So say #### {number}"} for number in range(3)]


@pytest.fixture(scope="module")
def generator(llama):
    return treadle.Generator(llama, max_new_tokens=4, **CPU)


@pytest.fixture
def replying(monkeypatch):
    """Return a function that makes the sampler give these texts in turn. One that ends with ... is cut off."""
    tokenizer = tiny.tokenizer()

    def script(*texts):
        def sample(self, requests, sampling, on_completion):
            completions = []
            for text in texts[: len(requests)]:
                is_cut_off = text.endswith("...")
                tokens = tokenizer.encode(text if is_cut_off else text + "<|im_end|>")
                completions.append(Completion(tokens=tokens, logprobs=[0.0] * len(tokens), truncated=is_cut_off))
            return completions

        monkeypatch.setattr(Sampler, "sample", sample)

    return script


def written(generator, tmp_path, rows=ROWS, **settings):
    return tiny.read_jsonl(generator.write_replies(rows, tmp_path / "out.jsonl", **settings))


def trained_on(kind, path, tokenizer=None, **settings):
    """Return the text of each sample that a task reads from the file, with the scored part in «»."""
    tokenizer = tokenizer or tiny.tokenizer()
    corpus = open_corpus(kind, treadle.DataOptions(train=str(path)), tokenizer, context=512, seed=0, **settings)
    texts = []
    for example in corpus.train[0].examples:
        for sample in example.samples:
            prompt = tokenizer.decode(sample.tokens[: sample.scored.argmax()])
            texts.append(f"{prompt}«{tokenizer.decode(sample.tokens[sample.scored])}»")
    return texts


def chat(question, reply, end="<|im_end|>"):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n«{reply}{end}»"


# Three replies to each of ROWS: one prompt has two right ones, one has none, and one has only right ones.
REPLIES = ("9", "0 ...", "So 0", "7", "8", "9", "2", "2.", "2")


def test_best_keeps_a_right_reply_that_has_ended_and_sft_reads_it_beside_the_answer(generator, replying, tmp_path):
    replying(*REPLIES)
    rows = written(generator, tmp_path, samples=3, reward="number", keep="best")
    assert [(row["prompt_id"], row["text"], row["reward"]) for row in rows] == [(0, "So 0", 1), (2, "2", 1)]
    assert rows[0]["answer"] == ROWS[0]["answer"]
    assert trained_on("chat", tmp_path / "out.jsonl") == [chat("What is 0?", "So 0"), chat("What is 2?", "2")]
    assert len(written(generator, tmp_path, samples=3, reward="number", keep="best", min_reward=0)) == 3


def test_a_reward_with_a_scale_of_its_own_keeps_the_best_of_every_prompt(generator, replying, tmp_path):
    replying(*REPLIES)

    def shortness(completions):
        return [-len(text) for text in completions]  # As in RL, a string prompt has completions that are strings.

    rows = written(generator, tmp_path, samples=3, reward=shortness, keep="best")
    assert [(row["text"], row["reward"]) for row in rows] == [("9", -1), ("7", -1), ("2", -1)]
    assert written(generator, tmp_path, samples=3, reward=shortness, keep="best", min_reward=0) == []

    def says_nine(completions):
        return [float(text == "9") for text in completions]

    rows = written(generator, tmp_path, samples=3, reward=says_nine, keep="best")
    assert [row["prompt_id"] for row in rows] == [0, 1]


def test_pairs_are_the_best_and_the_worst_where_they_differ(generator, replying, tmp_path):
    replying(*REPLIES)
    (pair,) = written(generator, tmp_path, samples=3, reward="number", keep="pairs")
    assert (pair["chosen_reward"], pair["rejected_reward"]) == (1, 0)
    assert trained_on("pair", tmp_path / "out.jsonl") == [chat("What is 0?", "So 0"), chat("What is 0?", "9")]


def test_all_replies_are_labelled_for_kto_and_sft_takes_the_right_ones(generator, replying, tmp_path):
    replying("0", "5", "1 ...", "5", "2", "5")
    rows = [*ROWS[:2], {"question": "And this?", "answer": "It has no number."}]
    rows = written(generator, tmp_path, rows, samples=2, reward="number")
    assert [row["reward"] for row in rows] == [1, 0, 1, 0, None, None]
    right = [chat("What is 0?", "0"), chat("What is 1?", "1 ...", end="")]
    assert trained_on("chat", tmp_path / "out.jsonl") == right
    labelled = trained_on("chat", tmp_path / "out.jsonl", columns=["label"], needs_verdict=True)
    assert labelled == [right[0], chat("What is 0?", "5"), right[1], chat("What is 1?", "5")]


def test_no_column_of_the_prompt_file_changes_what_is_trained(generator, replying, tmp_path):
    replying("A", "B")
    row = {"question": "Which?", "passage": "A passage.", "options": ["x", "y"], "system": "Be brief.", "answer": "A"}
    row |= {"Label": False, "weight": 0, "reasoning": "The passage says so.", "chosen": "C", "rejected": "D"}
    expected = "<|im_start|>system\nBe brief.<|im_end|>\n" + chat("A passage.\n\nWhich?\n\nA. x\nB. y", "A")
    for keep, kind in (("best", "chat"), ("all", "chat"), ("pairs", "pair")):
        (first, *_) = written(generator, tmp_path, [row], samples=2, reward="exact", keep=keep)
        assert (first["data/Label"], first["data/chosen"], first["answer"]) == (False, "C", "A")
        assert trained_on(kind, tmp_path / "out.jsonl")[0] == expected


def test_new_replies_to_scored_rows_do_not_inherit_their_labels(generator, replying, tmp_path):
    replying("9")
    scored = generator.write_replies(ROWS[:1], tmp_path / "scored.jsonl", reward="number")
    replying("0")
    (row,) = written(generator, tmp_path, scored)
    assert row["data/label"] is False and trained_on("chat", tmp_path / "out.jsonl") == [chat("What is 0?", "0")]


def test_a_call_of_a_tool_is_kept_as_a_call(generator, replying, tmp_path):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    replying(call, "No.")
    settings = {"samples": 2, "reward": "regex:add"}
    (row,) = written(generator, tmp_path, [{"prompt": "Add.", "functions": tools}], keep="best", **settings)
    assert row["tools"] == tools
    assert row["turns"][0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    (text,) = trained_on("chat", tmp_path / "out.jsonl")
    prompt, _, reply = text.partition("«")
    assert '"add"' in prompt and reply == call.replace("\n", "") + "<|im_end|>»"  # The template has its own form.
    written(generator, tmp_path, [{"prompt": "Add.", "tools": tools}], keep="pairs", **settings)
    assert trained_on("pair", tmp_path / "out.jsonl") == [text, f"{prompt}«No.<|im_end|>»"]


def test_images_reach_the_reward_and_a_task_in_another_folder(tmp_path):
    model = tiny_vision.save(tmp_path / "model", "llava")
    Image.new("RGB", (16, 16), "red").save(tmp_path / "red.png")
    rows = [{"prompt": "What?", "image": str(tmp_path / "red.png")}]
    rows += [{"prompt": "And <image>?", "image": Image.new("RGB", (16, 16), "blue")}]

    def redness(images):
        return [pictures[0].getpixel((0, 0))[0] for pictures in images]

    generator = treadle.Generator(model, max_new_tokens=3, **CPU)
    settings = {"reward": redness, "keep": "best", "schema": {"enum": [1]}}
    kept = tiny.read_jsonl(generator.write_replies(rows, tmp_path / "other" / "out.jsonl", **settings))
    assert [row["reward"] for row in kept] == [255, 0] and kept[0]["images"] == [rows[0]["image"]]
    tokenizer = generator._loaded.tokenizer
    options = treadle.DataOptions(train=str(tmp_path / "other" / "out.jsonl"))
    chats = open_corpus("chat", options, tokenizer, context=512, seed=0).train[0].examples
    prompts = open_corpus("prompt", treadle.DataOptions(train=rows), tokenizer, context=512, seed=0).train[0].examples
    for prompt, trained in zip(prompts, chats, strict=True):  # An image's tokens have ids that are made of its content.
        (sample,) = trained.samples
        assert sample.tokens[: sample.scored.argmax()].tolist() == prompt.samples[0].tokens.tolist()


def test_pass_at_k_is_the_mean_over_all_choices_of_k_replies():
    rewards = [[1, 0, 0, 1, 0.5], [0, 0, None, 0, 2], [0] * 5]
    for k in range(1, 6):
        chances = [fmean(any((r or 0) >= 1 for r in chosen) for chosen in combinations(row, k)) for row in rewards]
        assert pass_at_k([*rewards, [None] * 5], k, 1) == pytest.approx(fmean(chances))


def test_the_command_ends_with_the_mean_reward_and_pass_at_k(llama, replying, tmp_path, capsys):
    replying(*REPLIES)
    command = ["generate", "--model", llama, "--device", "cpu", "--samples", "3", "--to", str(tmp_path / "out.jsonl")]
    command += ["--data", tiny.write_jsonl(tmp_path / "in.jsonl", ROWS)]
    assert main([*command, "--reward", "[{name: number, weight: 1}]"]) == 0
    ending = "Mean reward 0.5556. With a reward of 1 or more as right: pass@1 0.5556, pass@2 0.6667, pass@3 0.6667.\n"
    assert capsys.readouterr().err.endswith(ending)
    assert main([*command, "--reward", "regex:So: |^7", "--keep", "best"]) == 0  # This would be a mapping in YAML.
    assert [row["text"] for row in tiny.read_jsonl(tmp_path / "out.jsonl")] == ["7"]
    metrics = treadle.generate(llama, ROWS, tmp_path / "out.jsonl", samples=3, reward="number", keep="best", **CPU)
    assert (metrics["reward"], metrics["pass@3"], metrics["kept"]) == (5 / 9, 2 / 3, 2)


def test_samples_differ_and_the_first_is_the_reply_without_them(generator, tmp_path):
    alone = written(generator, tmp_path)
    rows = written(generator, tmp_path, samples=3)
    assert [row["text"] for row in rows[::3]] == [row["text"] for row in alone]
    assert len({row["text"] for row in rows}) == 9 and [row["sample_index"] for row in rows] == [0, 1, 2] * 3


def test_a_judge_and_a_reward_model_score_replies(generator, llama, tmp_path):
    with MockJudge() as judge:
        options = treadle.JudgeOptions(rubric="Be good.", url=judge.url)
        rows = written(generator, tmp_path, samples=2, reward="judge:m", judge=options)
    assert [row["reward"] for row in rows] == [score_of(row["text"]) / 10 for row in rows]
    treadle.train(runs.options(treadle.RewardModel, llama, tmp_path / "scorer", steps=1))
    settings = {"samples": 2, "reward": str(tmp_path / "scorer" / "model")}
    rewards = [row["reward"] for row in written(generator, tmp_path, **settings)]
    best = [row["reward"] for row in written(generator, tmp_path, keep="best", **settings)]
    assert best == [max(rewards[start : start + 2]) for start in (0, 2, 4)]


@pytest.mark.parametrize("keep", ["all", "pairs"])
def test_a_stopped_job_ends_with_the_same_file_and_refuses_other_settings(generator, tmp_path, monkeypatch, keep):
    monkeypatch.setattr(writing, "_AT_ONCE", 4)
    seen = []

    def reward(completion_ids, prompts):
        """Depends on the batch, which a resume must therefore keep whole."""
        seen.extend(prompts)
        if fails_at in prompts:
            raise ValueError("broken")
        return [ids[0] + len(completion_ids) for ids in completion_ids]

    rows = [{"prompt": str(number)} for number in range(5)]
    settings = {"samples": 2, "reward": reward, "keep": keep}
    fails_at = None
    whole = generator.write_replies(rows, tmp_path / "whole.jsonl", **settings).read_bytes()
    fails_at = "4"
    with pytest.raises(TreadleError, match="broken"):
        generator.write_replies(rows, tmp_path / "[out].jsonl", **settings)
    (partial,) = tmp_path.glob(".*.partial")
    partial.write_bytes(partial.read_bytes()[:-9])  # A kill has torn the second batch.

    fails_at = None
    for change in ({"seed": 1}, {"samples": 3}, {"reward": "regex:a"}, {"min_reward": 9}, {"max_new_tokens": 5}):
        with pytest.raises(InputError, match=f"begun with another --{next(iter(change))} "):
            generator.write_replies(rows, tmp_path / "[out].jsonl", **settings | change)
    seen.clear()
    assert generator.write_replies(rows, tmp_path / "[out].jsonl", **settings).read_bytes() == whole
    assert seen == list("223344") and not list(tmp_path.glob(".*"))


def test_no_other_file_is_overwritten(generator, tmp_path):
    path = tmp_path / "out.jsonl"
    with claimed(path, None), pytest.raises(InputError, match="Another process"):
        generator.write_replies(ROWS, path)
    mine = json.dumps({"prompt": "a", "chosen": "b", "rejected": "c"})

    def takes_the_name(completions):
        path.write_text(mine)
        return [1] * len(completions)

    for _ in range(2):  # The file appears during the first job, and is there before the second.
        with pytest.raises(InputError, match="will not be overwritten"):
            generator.write_replies(ROWS, path, reward=takes_the_name)
    assert path.read_text() == mine


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--keep best", "--keep best needs --reward"),
        ("--min_reward 1", "--min_reward needs --reward"),
        ("--keep pairs --reward number", "needs --samples 2"),
        ("--samples 0", "at least 1"),
        ("--samples 2 --temperature 0", "would be the same"),
        ("--reward number --judge.rubric Good", "need --reward judge"),
        ("--reward number --sandbox.seconds 1", "need --reward tests"),
        ("--reward number:gold", "needs the column 'gold'"),
    ],
)
def test_flags_that_cannot_act_are_refused_before_anything_is_written(llama, tmp_path, capsys, flags, message):
    files = ["--data", tiny.write_jsonl(tmp_path / "in.jsonl", ROWS), "--to", str(tmp_path / "out.jsonl")]
    assert main(["generate", "--model", llama, "--device", "cpu", *files, *flags.split()]) == 2
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
    assert main(["generate", "--model", llama, "--prompt", "a", *flags.split()]) == 2


def test_a_reward_gets_the_prompts_of_the_written_pairs_in_the_form_in_which_it_scored_them(
    generator, replying, tmp_path
):
    replying(*REPLIES)
    messages = [{"role": "user", "content": "What is 0?"}]
    for prompt in ("What is 0?", messages):
        rows = [{"prompt": prompt, "answer": "0"}]
        (pair,) = written(generator, tmp_path, rows, samples=3, reward="number", keep="pairs")
        assert pair["prompt"] == prompt
        assert trained_on("pair", tmp_path / "out.jsonl") == [chat("What is 0?", "So 0"), chat("What is 0?", "9")]
