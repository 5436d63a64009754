import io
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

import treadle
from treadle.cli.main import main
from treadle.model.loading import source as origin

import runs
import tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, llama):
    """A working folder with a model, data and a reward function."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").symlink_to(llama)
    tiny.write_jsonl(tmp_path / "chats.jsonl", runs.chats())
    tiny.write_jsonl(tmp_path / "unscored.jsonl", [{"messages": [{"role": "user", "content": "hello"}]}])
    (tmp_path / "rewards.py").write_text(
        "def first(completion_ids, **columns):\n    return [ids[0] for ids in completion_ids]\n"
    )
    (tmp_path / "typo.yaml").write_text("optim:\n  lrr: 1\n")


NO_DATA = "sft --model tiny --log.peak_tflops 1"
NO_MODEL = "sft --data.train chats.jsonl --log.peak_tflops 1"
SFT = f"{NO_DATA} --data.train chats.jsonl"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("stf", "Did you mean sft?"),
        (f"{SFT} --stpes 3", "Did you mean --steps?"),
        (f"{SFT} --lr 3", "Did you mean --optim.lr?"),
        (f"{SFT} --learning_rate 1e-4", "that is --optim.lr"),
        (f"{SFT} --gradient-accumulation-steps=4", "lower --micro_batch_tokens"),
        (f"{SFT} --lora.use_dora true", "that is --lora.variant dora"),
        (f"{SFT} --optim.warmup_ratio 0.1", "that is --optim.warmup_steps, which takes a number below 1"),
        (f"{SFT} more.jsonl", "'more.jsonl' belongs to no flag"),
        (f"{SFT},more.jsonl", "Write several sources as a list"),
        (f"sweep {SFT} --grid {{optim.lr:[1,2]}}", "with a space after each colon"),
        (f"{SFT} --step 3", "--step is not a flag"),
        (f"{SFT} --steps many", "--steps takes a whole number, not 'many'"),
        (f"{SFT} --steps 0", "--steps must be at least 1"),
        (f"{SFT} --steps 1 --epochs 1", "not both"),
        (f"{SFT} --optim.name lion", "one of adamw, adamw8bit, muon, sgd"),
        (f"{SFT} --optim.lr -1", "--optim.lr must be"),
        (f"{SFT} --compile maybe", "true or false"),
        (f"{SFT} --config typo.yaml", "Did you mean optim.lr?"),
        (f"{SFT} --config none.yaml", "none.yaml"),
        (f"{SFT} --config", "--config needs the name of a YAML file"),
        (f"{SFT} --lora 16", "--lora is a group of flags. See treadle sft --help lora."),
        (f"{NO_DATA} --data.train none.jsonl", "none.jsonl"),
        (f"{NO_DATA} --data.train unscored.jsonl", "unscored.jsonl"),
        (f"{SFT} --data.max_length 4", "10 of 10 rows would be dropped"),
        (f"{SFT} --data.max_length 4 --data.overlong cut", "no scored token"),
        (f"{NO_MODEL} --model no/such-model", "no/such-model is no folder"),
        (f"{NO_MODEL} --model .", "has no config.json"),
        (f"{NO_MODEL} --model tiny/config.json", "--from_scratch"),
        (f"{NO_MODEL} --model tiny/config.json --from_scratch true", "--tokenizer"),
        (f"{SFT} --save.best eval/loss", "needs validation data"),
        (f"{SFT} --out chats.jsonl", "is a file"),
        ("sft --data.train chats.jsonl", "--model is missing"),
        ("sft --model tiny", "--data.train is missing"),
        ("grpo --model tiny --data.train chats.jsonl", "--reward is missing"),
        ("grpo --model tiny --data.train chats.jsonl --reward rewards.py:last", "no function 'last'"),
        ("eval --model tiny", "The task comes first"),
        ("eval sft --model tiny", "nothing to evaluate"),
        ("eval grpo --model tiny --data.valid chats.jsonl --rollout.temperature 0.7", "needs --eval.samples"),
        ("export tiny --to out --step 1", "need a run's folder"),
        ("report tiny", "tiny"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_before_the_weights_load(command, message, capsys, monkeypatch):
    monkeypatch.setattr(origin, "load_pretrained", lambda *args, **kwargs: pytest.fail("the weights were loaded"))
    assert main(command.split()) == 2
    *notes, error = capsys.readouterr().err.splitlines()
    assert error.startswith("error: ") and message in error and not any("error" in note for note in notes)
    assert not Path("runs").exists()


def test_flags_win_over_the_file_and_config_yaml_repeats_the_run_from_anywhere(tmp_path, monkeypatch):
    Path("base.yaml").write_text("epochs: 9\nbatch_size: 2\noptim:\n  lr: 1e-2\n  warmup_steps: 1\n")
    flags = ["--reward", "[{name: rewards.py:first, weight: 2}]", "--rollout.max_new_tokens", "4"]
    command = "grpo --model tiny --data.train chats.jsonl --steps 2 --optim.lr 1e-3 --config base.yaml"
    assert main([*command.split(), *flags]) == 0
    [first] = (tmp_path / "runs").glob("grpo-*")
    config = yaml.safe_load((first / "config.yaml").read_text())
    assert (config["epochs"], config["batch_size"]) == (None, 2)
    assert (config["optim"]["lr"], config["optim"]["decay_steps"]) == (1e-3, 2)
    monkeypatch.chdir(first)
    assert main(["grpo", "--config", "config.yaml", "--out", str(tmp_path / "second")]) == 0
    runs.assert_same_run(tmp_path / "second", first)
    assert {"run.log", "tensorboard", "checkpoints", "rollouts"} <= {path.name for path in first.iterdir()}


def test_every_other_command_works_on_a_run(capsys, monkeypatch):
    assert main(f"{SFT} --steps 30 --optim.lr 1e-2 --data.valid chats.jsonl --out run".split()) == 0
    assert main(["export", "run", "--to", "half", "--dtype", "bfloat16"]) == main(["report", "run"]) == 0
    assert Path("half/model.safetensors").exists() and "<html" in Path("report.html").read_text()
    assert main(["eval", "sft", "--config", "run/config.yaml"]) == 2
    assert "To evaluate what the run trained, pass --model" in capsys.readouterr().err
    assert main(["eval", "sft", "--config", "run/config.yaml", "--model", "run/model"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(
        {"eval/examples": 10, "eval/loss": runs.column("run", "eval/loss")[0]}
    )
    assert main(f"inspect {SFT}".split()) == 0
    assert "prompt" in capsys.readouterr().out

    model, tokenizer = tiny.AutoModelForCausalLM.from_pretrained("run/model"), tiny.tokenizer()
    prompt = torch.tensor(
        [tokenizer.apply_chat_template([{"role": "user", "content": "red"}], add_generation_prompt=True)["input_ids"]]
    )
    expected = tokenizer.decode(
        model.generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :], skip_special_tokens=True
    )
    generate = ["generate", "--model", "run", "--temperature", "0", "--max_new_tokens", "9", "--precision", "float32"]
    assert main([*generate, "--prompt", "red"]) == 0
    assert expected and capsys.readouterr().out == f"{expected}\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("red\n\nblue\n"))
    assert main(generate) == 0
    assert capsys.readouterr().out.splitlines()[:-1] == [expected]


def test_the_demo_prints_accuracy_and_answers_before_and_after(capsys):
    assert main(["demo", "--model", "tiny", "--steps", "1"]) == 0
    assert "Held-out accuracy: 0% before, 0% after" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_runs(recipe):
    task = recipe.read_text().partition(" --config")[0].split()[-1]
    Path("text.txt").write_text("To be, or not to be. " * 50)
    tiny.write_jsonl(Path("sums.jsonl"), [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(20)])
    flags = (
        "--data.train text.txt"
        if task == "pretrain"
        else "--data.train sums.jsonl --data.valid sums.jsonl --model tiny --batch_size 2"
    )
    if task == "grpo":
        flags += " --rollout.max_new_tokens 3 --data.max_length 400"
    if task == "sft":
        flags += " --data.max_length 400"
        flags += "".join(f" --parallel.{kind} 1" for kind in ("dp", "replicas", "tp", "cp", "ep"))
    assert main([task, "--config", str(recipe), "--steps", "1", "--out", "run", "--device", "cpu", *flags.split()]) == 0
    assert runs.column("run", "loss")[0] is not None


def test_sigterm_saves_and_exits_143():
    process = subprocess.Popen(
        [sys.executable, "-m", "treadle", *f"{SFT} --steps 100000 --out run".split()], stderr=subprocess.PIPE
    )
    while process.poll() is None and not (
        Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size
    ):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert b"Traceback" not in process.communicate()[1] and process.returncode == 143
    assert runs.saved_steps("run") == runs.column("run", "step")[-1:]


def test_help_and_typos_import_nothing_heavy():
    code = """if True:
        import contextlib, sys
        from treadle.cli.main import main
        for command in (["--help"], ["grpo", "--help"], ["sft", "--typo"]):
            with contextlib.suppress(SystemExit):
                main(command)
        sys.exit(", ".join({"torch", "transformers", "datasets", "peft"} & set(sys.modules)) or 0)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "pretrain" in done.stdout and "--rollout.group_size" in done.stdout


def test_every_public_name_is_there_and_documented():
    manual = (ROOT / "docs" / "reference" / "python.md").read_text()
    assert [name for name in treadle.__all__ if getattr(treadle, name).__name__ != name or name not in manual] == []
