"""Runs the commands and the code of a page of the manual, or of a notebook, on tiny models.

CONTRIBUTING.md, under "Writing the manual", says how a page is written for this.
"""

import contextlib
import io
import itertools
import json
import re
import runpy
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import yaml
from markdown_it import MarkdownIt

import treadle
from treadle.cli.main import main
from treadle.tasks.registry import TASKS

ROOT = Path(__file__).parents[1]
HUB_MODEL = re.compile(r"(?:HuggingFaceTB|Qwen|sentence-transformers)/[\w.-]*\w")
# These commands need a server, a GPU, another program or the user's own files, so only their flags are checked.
NEEDS_MORE = re.compile(
    r"^(serve|demo)\b|^verify$|://|verifiers:|openenv:|mcp:"
    r"|--(wandb\.|push|format gguf|device cuda|model M |\w+\.(url|ray_address|agent_host))"
)
# These commands start processes, or are slow for another reason. Only a guide's wide test runs them.
SLOW = re.compile(r"--(parallel\.|profile\.|judge\.|rollout\.workers)")
SHELL_OPERATOR = re.compile(r"[|&;]+|\d?[<>].*")


@dataclass
class Block:
    """A block of code, with what the comment `<!-- test: ... -->` before it asks for."""

    language: str
    text: str
    place: str  # where it is, for a failure's message
    file: str | None = None  # the fence's title
    request: str = ""

    @property
    def is_shell(self):
        return self.language in ("", "sh", "bash")


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks_of(page):
    if page.suffix == ".ipynb":
        return list(_notebook_blocks(page))
    return list(_markdown_blocks(page))


def _notebook_blocks(notebook):
    for number, cell in enumerate(json.loads(notebook.read_text())["cells"], start=1):
        if cell["cell_type"] == "code":
            yield Block(language="python", text="".join(cell["source"]), place=f"{notebook.name}, cell {number}")


def _markdown_blocks(page):
    request = ""
    for token in tokens_of(page):
        if token.type == "html_block":
            request = _request_in(token.content, page)
        elif token.type in ("code_block", "fence"):
            title = re.search(r'title="(.+?)"', token.info)
            yield Block(
                language=token.info.partition(" ")[0],
                text=token.content,
                place=f"{page.name}, the block at line {token.map[0] + 1}",
                file=title[1] if title else None,
                request=request,
            )
            request = ""


def _request_in(html, page):
    comment = re.match(r"<!-- test: (.*?)\s*-->", html, re.DOTALL)
    if not comment:
        return ""
    assert comment[1].startswith(("with --", "parse only", "fails", "wide")), f"{page.name} has an unknown {comment[0]}"
    return comment[1]


def is_wide(page):
    """Return whether `make test` only parses the page."""
    return re.search(r"^<!-- test: wide\b", page.read_text(), re.MULTILINE) is not None


def has_slow_commands(page):
    return any(block.is_shell and SLOW.search(block.text) for block in blocks_of(page))


def prepare_folder(folder, page, *, chat_model, vision_model, encoder):
    """Fill a folder with the files that the page's reader has. Each hub model's name becomes a tiny model's folder."""
    if page.suffix == ".ipynb":  # Jupyter runs a notebook in the notebook's own folder.
        shutil.copytree(page.parent / "data", folder / "data")
    else:
        shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("runs"))
        shutil.copytree(ROOT / "recipes", folder / "recipes")
        shutil.copy(ROOT / "README.md", folder)
    for name in set(HUB_MODEL.findall(page.read_text())):
        link = folder / name
        link.parent.mkdir(exist_ok=True)
        if name.startswith("sentence-transformers/"):
            link.symlink_to(encoder)
        else:
            link.symlink_to(vision_model if "VL" in name else chat_model)


def run_page(page, *, wide):
    """Run the page's blocks in order, in the working directory. With `wide`, run the slow ones too."""
    variables = {"__name__": "__main__"}
    leaves_page_out = is_wide(page) and not wide
    for block in blocks_of(page):
        parse_only = leaves_page_out or block.request.startswith("parse only")
        if block.file:
            _write_or_compare(block)
        if block.language == "yaml":
            assert yaml.safe_load(block.text), block.place
        elif block.language == "python":
            code = compile(block.text, block.place, "exec")
            if not parse_only and not block.file:
                exec(code, variables)
        elif block.is_shell:
            # A shell script that the reader writes, such as a job for Slurm, is for another machine.
            _run_shell(block, parse_only=parse_only or bool(block.file) or "torchrun" in block.text, wide=wide)


def _write_or_compare(block):
    original = ROOT / block.file
    if original.is_file():
        assert block.text in original.read_text(), f"{block.place} is not a part of {block.file}."
    else:
        Path(block.file).parent.mkdir(parents=True, exist_ok=True)
        Path(block.file).write_text(block.text)


def _run_shell(block, *, parse_only, wide):
    for program, *arguments in commands_in(block.text):
        if program == "python":
            if not parse_only and Path(arguments[0]).is_file():
                _run_script(arguments)
            continue
        line = " ".join(arguments)
        must_fail = block.request.startswith("fails")
        if parse_only or NEEDS_MORE.search(line) or (SLOW.search(line) and not wide):
            assert _flags_are_accepted(arguments) or must_fail, f"{block.place}: treadle {line}"
            continue
        arguments = _shortened(arguments)
        if block.request.startswith("with "):
            _, *words = shlex.split(block.request)
            arguments = _overridden(arguments, dict(zip(words[::2], words[1::2], strict=True)))
        with mock.patch("sys.stdin", io.StringIO("Hello.\n")):
            failed = main(arguments) != 0
        assert failed == must_fail, f"{block.place}: treadle {shlex.join(arguments)}"


def commands_in(text):
    """Yield the words of each `treadle` command and each Python script. `...` stands for a model and data."""
    for line in text.replace("\\\n", " ").splitlines():
        command = re.search(r"(?:^|\s)(treadle [a-z]+\b.*|python \S+\.py\b.*)", line)
        if command and not line.lstrip().startswith("#"):
            words = shlex.split(command[1].replace(" ...", " --model M --data.train D"), comments=True)
            yield list(itertools.takewhile(lambda word: not SHELL_OPERATOR.fullmatch(word), words))


def _run_script(arguments):
    with mock.patch("sys.argv", arguments):
        runpy.run_path(arguments[0], run_name="__main__")


class _Accepted(BaseException):
    """A command has parsed its flags, and would now begin its work."""


def _flags_are_accepted(arguments):
    """Run a command up to its call of the Python API."""
    functions = [f"treadle.{name}" for name in treadle.__all__ if name.islower()]
    with contextlib.ExitStack() as patches:
        for target in (*functions, "treadle.Generator", "treadle.commands.demo.demo"):
            patches.enter_context(mock.patch(target, side_effect=_Accepted))
        try:
            return main(arguments) == 0
        except _Accepted:
            return True
        except SystemExit as end:  # as after --help
            return not end.code


def _shortened(arguments):
    """Return the same command with two small steps, or with short replies."""
    command = arguments[0]
    if command == "generate":
        return _overridden(arguments, {"--max_new_tokens": "4"})
    task = arguments[1] if command in ("sweep", "verify") else command
    if task not in TASKS:
        return arguments
    arguments = ["--steps" if word == "--epochs" else word for word in arguments]
    values = {"--steps": "2", "--batch_size": "2", "--log.peak_tflops": "1"}
    if task in ("grpo", "ppo") or "--distill.on_policy" in arguments:
        values |= {"--rollout.max_new_tokens": "4", "--rollout.group_size": "2"}
    return _overridden(arguments, values)


def _overridden(arguments, values):
    arguments = list(arguments)
    for flag, value in values.items():
        if flag in arguments:
            arguments[arguments.index(flag) + 1] = value
        else:
            arguments += [flag, value]
    return arguments
