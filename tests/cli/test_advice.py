"""A message advises only flags that the command which gives it has."""

import ast
import contextlib
import io
import re
from functools import cache
from pathlib import Path

import pytest

import treadle
from treadle.cli.main import COMMANDS, main
from treadle.flags import declared_flags
from treadle.tasks.registry import TASKS

import tiny

SOURCE = Path(treadle.__file__).parent
FLAG = re.compile(r"(?<![\w-])--[a-z]\w*+(?:\.\w+)*+(?![-*]|\.\*)")  # Ours never have a hyphen inside.
LISTED_FLAG = re.compile(r"^  (?:-h, )?(--[\w.]+)|, (--[\w.]+)", re.MULTILINE)


@cache
def flags_of(command):
    """Return the flags that the command's help lists."""
    words = command.split()
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*words, "--help", "all"] if words[-1] in TASKS else [*words, "--help"])
    return {first or other for first, other in LISTED_FLAG.findall(printed.getvalue())} | {"--help"}


def advised_flags(text):
    """Return the flags in a message, but not those in a sentence that names another command to give them to."""
    sentences = [sentence for sentence in re.split(r"\.\s", text) if "`treadle " not in sentence]
    return set(FLAG.findall(" ".join(sentences)))


def flags_in_messages(file):
    """Return the flags in a module's strings that are sentences, without its docstrings and any unfinished name."""
    tree = ast.parse(file.read_text())
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    flags = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
            finished = re.sub(r"--[\w.]*[._]$", "", node.value)
            flags.update(FLAG.findall(finished) if " " in finished else [])
    return flags


def test_every_flag_that_a_message_names_exists():
    commands = [command for command in COMMANDS if command not in ("plan", "inspect", "eval", "sweep", *TASKS)]
    known = set().union(*map(flags_of, [*commands, "plan sft", "inspect sft", "sweep sft"]))
    for task in TASKS.values():
        known.update(f"--{name}" for name, _ in declared_flags(task))
    # The modules for servers, llama.cpp and Ollama also say how to start or build those.
    outside = ("llama_cpp", "modelfile")
    files = [file for file in SOURCE.rglob("*.py") if "servers" not in file.parts and file.stem not in outside]
    files = [file for file in files if " --" in file.read_text() or '"--' in file.read_text()]
    unknown = {str(file.relative_to(SOURCE)): flags_in_messages(file) - known for file in files}
    assert {name: flags for name, flags in unknown.items() if flags} == {}


BAD_FILES = {
    "broken.jsonl": b'{"prompt": "a"}\n{broken\n',
    "unknown.jsonl": b'{"ask": "a", "tell": "b"}\n',
    "two.jsonl": b'{"question": "a", "problem": "b"}\n',
    "changing.jsonl": b'{"prompt": "a"}\n{"other": "b"}\n',
    "long.jsonl": b'{"prompt": "' + b"a" * 600 + b'"}\n',
    "key.jsonl": b'{"messages": [{"role": "user", "content": "a", "mood": "calm"}]}\n',
    "image.jsonl": b'{"prompt": "a", "image": "https://example.invalid/a.png"}\n',
    "context.jsonl": b'{"prompt": "a", "passage": "b", "label": 3, "weight": 2}\n',
    "ragged.csv": b"prompt,id\na,1,2\n",
    "legacy.csv": "prompt\nun café, s'il vous plaît\n".encode("cp1252"),
    "empty.jsonl": b"",
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_generate_advises_only_its_own_flags_on_a_doubtful_file(name, llama, tmp_path, capsys):
    (tmp_path / name).write_bytes(BAD_FILES[name])
    files = ["--data", str(tmp_path / name), "--to", str(tmp_path / "replies.jsonl")]
    assert main(["generate", "--model", llama, "--max_new_tokens", "1", *files]) in (0, 2)
    assert advised_flags(capsys.readouterr().err) - flags_of("generate") == set()


@pytest.mark.parametrize("command", ["generate --prompt a --model", "serve --port 0 --model", "export --to out"])
@pytest.mark.parametrize("model", ["missing/model", "empty", "config/config.json", "config", "weights"])
def test_a_command_advises_only_its_own_flags_on_a_model_that_it_cannot_load(
    command, model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    tiny.model().config.save_pretrained("config")
    tiny.model().save_pretrained("weights")
    status = main([*command.split(), model])
    assert status == 2 or model == "weights"
    assert advised_flags(capsys.readouterr().err) - flags_of(command.split()[0]) == set()
