"""The manual stays true: its commands and code run, and its links, flags and paths exist."""

import contextlib
import io
import re
import shlex
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

import treadle
from treadle.cli.main import main
from treadle.tasks import registry

import sandboxing
import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TASKS = set(registry.TASKS)
HUB_MODEL = re.compile(r"(HuggingFaceTB|Qwen)/[\w.-]+")
# Commands with these flags need ranks, workers, servers, a profiler, a judge or verifiers. Other tests run those.
ONLY_PARSED = re.compile(r"--(parallel\.|wandb\.|profile\.|judge\.|rollout\.(workers|url))|verifiers:|openenv:|mcp:")
OTHER_PROGRAMS_FLAGS = {"--host", "--port", "--nnodes", "--logdir", "--signal", "--mem"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Stands in for every hub model. Its tokens are bytes, so prompts need a long context."""
    return tiny.save(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


def elements(page, *kinds):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ())) if token.type in kinds]


def commands(block):
    """The arguments of each `treadle` command in a block of shell. `...` stands for a model and data."""
    for line in block.replace("\\\n", " ").splitlines():
        if command := re.search(r"(?:^|\s)treadle ([a-z]+\b.*)", line):
            yield shlex.split(command[1].replace(" ...", " --model M --data.train D"), comments=True)


def shortened(arguments):
    """The same command with two small steps, or a short reply."""
    if arguments[0] == "generate":
        return overridden(arguments, {"--max_new_tokens": "4"})
    if arguments[0] not in TASKS:
        return arguments
    arguments = ["--steps" if word == "--epochs" else word for word in arguments]
    values = {"--steps": "2", "--batch_size": "2", "--log.peak_tflops": "1"}
    if arguments[0] in ("grpo", "ppo") or "--distill.on_policy" in arguments:
        values |= {"--rollout.max_new_tokens": "4", "--rollout.group_size": "2"}
    return overridden(arguments, values)


def overridden(arguments, values):
    arguments = list(arguments)
    for flag, value in values.items():
        if flag in arguments:
            arguments[arguments.index(flag) + 1] = value
        else:
            arguments += [flag, value]
    return arguments


@each_page
def test_the_commands_and_code_run_in_the_order_shown(page, model, tmp_path, monkeypatch):
    if page.name == "unit-tests.md" and sandboxing.MISSING:
        pytest.skip("This page needs bubblewrap: apt install bubblewrap")
    for name in ("examples", "recipes", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "__main__"}
    for block in elements(page, "code_block", "fence"):
        text = HUB_MODEL.sub(model, block.content)
        if block.info == "python":
            exec(compile(text, f"{page.name}, the block at line {block.map[0] + 1}", "exec"), variables)
        elif block.info == "yaml":
            assert yaml.safe_load(text)
        elif block.info in ("", "sh"):
            for arguments in commands(text):
                with monkeypatch.context() as patch:
                    patch.setattr("sys.stdin", io.StringIO("Hello.\n"))
                    if ONLY_PARSED.search(" ".join(arguments)) or "torchrun" in text:
                        patch.setattr(treadle, "train", lambda options: None)
                    if arguments == ["verify"]:  # it takes a minute, and tests/commands runs it
                        continue
                    assert main(shortened(arguments)) == 0, shlex.join(arguments)


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda recipe: recipe.name)
def test_a_recipe_holds_valid_settings_for_its_task(recipe, monkeypatch):
    monkeypatch.setattr(treadle, "train", lambda options: None)
    task = re.search(r"(\w+) --config", recipe.read_text())[1]
    assert main([task, "--config", str(recipe), "--data.train", "D"]) == 0


def test_every_flag_in_the_docs_exists(capsys):
    def help_of(*command):
        with contextlib.suppress(SystemExit):
            main([*command, "--help", *["all"] * bool(TASKS & set(command))])
        return capsys.readouterr().out

    names = re.findall(r"^  ([a-z]+) ", help_of(), re.MULTILINE)
    flag = re.compile(r"(?<![\w-])--[a-z]\w*+(?:\.\w+)*+(?![-*]|\.\*)")  # ours never have a hyphen inside
    known = set(
        flag.findall("".join(help_of(name) for name in names) + help_of("inspect", "sft") + help_of("plan", "sft"))
    )
    known |= set(flag.findall("".join(script.read_text() for script in ROOT.glob("benchmarks/**/*.py"))))
    for page in PAGES:
        shown = [code.content for code in elements(page, "code_inline")]
        assert set(flag.findall(" ".join(shown))) - known - OTHER_PROGRAMS_FLAGS == set(), page.name


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in elements(page, "link_open", "image"):
        target = link.attrs.get("href") or link.attrs["src"]
        if "://" not in target:
            name, _, anchor = target.partition("#")
            file = page.parent / name if name else page
            assert file.exists(), target
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], target


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/.])(?:\w+/)+[\w-]+\.(?:py|cpp|jinja|yaml|sh)\b", page.read_text())
    found = [path for path in paths if (ROOT / path).exists() or (ROOT / "src/treadle" / path).exists()]
    assert [path for path in paths if path not in found and not path.startswith(("runs/", "RUN/"))] == []


def test_the_readme_lists_every_page_and_the_python_page_every_public_name():
    readme, python = (ROOT / "README.md").read_text(), (ROOT / "docs/reference/python.md").read_text()
    assert [page.name for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme] == []
    assert [name for name in treadle.__all__ if not re.search(rf"\b{name}\b", python)] == []


def test_the_tutorial_shows_the_reward_function_that_it_uses():
    function = (ROOT / "examples/rewards.py").read_text().partition("\ndef ")[2]
    assert function and function in (ROOT / "docs/tutorial.md").read_text()
