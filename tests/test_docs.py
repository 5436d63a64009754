"""The manual stays true: its commands and code run, and its links, flags and paths exist."""

import contextlib
import re
import runpy
import subprocess
import sys

import pytest
import tiny_encoders

import treadle
from treadle.cli.main import COMMANDS, main
from treadle.tasks import registry

import manual
import sandboxing
import tiny
import tiny_vision

ROOT = manual.ROOT
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))
SLOW_PAGES = [page for page in PAGES if manual.is_wide(page) or (page in GUIDES and manual.has_slow_commands(page))]
TASKS = set(registry.TASKS)
OTHER_PROGRAMS_FLAGS = {"--host", "--port", "--nnodes", "--logdir", "--signal", "--mem"}
USES_SANDBOX = re.compile(r"--reward tests|--rollout\.tools python")


def name_of(page):
    return str(page.relative_to(ROOT))


each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """These stand in for every hub model. Their tokens are bytes, so prompts need a long context."""
    return {
        "chat_model": tiny.save(tmp_path_factory.mktemp("chat"), max_position_embeddings=4096),
        "encoder": tiny_encoders.save(tmp_path_factory.mktemp("encoder")),
        "vision_model": tiny_vision.save(tmp_path_factory.mktemp("vision"), "idefics3", max_position_embeddings=4096),
    }


def elements(page, *kinds):
    blocks = manual.tokens_of(page)
    return [token for block in blocks for token in (block, *(block.children or ())) if token.type in kinds]


@pytest.mark.parametrize(
    ("page", "wide"),
    [
        *(pytest.param(page, False, id=name_of(page)) for page in PAGES + NOTEBOOKS),
        *(pytest.param(page, True, id=f"{name_of(page)}-wide", marks=pytest.mark.wide) for page in SLOW_PAGES),
    ],
)
def test_the_commands_and_code_run_in_the_order_shown(page, wide, models, tmp_path, monkeypatch):
    if sandboxing.MISSING and any(USES_SANDBOX.search(block.text) for block in manual.blocks_of(page)):
        pytest.skip("This page needs bubblewrap: apt install bubblewrap")
    manual.prepare_folder(tmp_path, page, **models)
    monkeypatch.chdir(tmp_path)
    manual.run_page(page, wide=wide)


@pytest.mark.parametrize(
    "text",
    [
        "```sh\ntreadle report runs/missing\n```",
        "```sh\ntreadle serve --model runs/chat --no_such_flag 1\n```",
        "<!-- test: wide -->\n\n```sh\ntreadle sft --model runs/chat --no_such_flag 1\n```",
        "<!-- test: fails -->\n\n```sh\ntreadle plan sft --model Qwen/Qwen3-0.6B\n```",
        "<!-- test: prase only -->",
        '```python title="examples/rewards.py"\nnot_in_that_file = 1\n```',
        '```python title="mine.py"\nassert False\n```\n\n```sh\npython mine.py\n```',
    ],
    ids=["command", "server's flag", "wide page's flag", "no refusal", "comment", "excerpt", "script"],
)
def test_a_page_that_is_wrong_fails(text, models, tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(text)
    manual.prepare_folder(tmp_path, page, **models)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError):
        manual.run_page(page, wide=False)


@pytest.mark.parametrize("guide", GUIDES, ids=name_of)
def test_a_guide_has_no_command_in_a_block_that_is_not_run(guide):
    command = re.compile(rf"^(\$ )?treadle ({'|'.join(COMMANDS)}) ", re.MULTILINE)
    outputs = [block for block in manual.blocks_of(guide) if block.language in ("text", "console")]
    assert [block.place for block in outputs if command.search(block.text)] == [], "Fence commands as sh."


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
    helps = [help_of(name) for name in names]
    helps += [help_of(name, "sft") for name in names if name not in TASKS]  # as in `treadle plan sft`
    known = set(flag.findall("".join(helps)))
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
    paths = re.findall(r"(?<![\w/.-])(?:\w+/)+[\w-]+\.(?:py|cpp|jinja|yaml|sh)\b", page.read_text())
    found = [path for path in paths if (ROOT / path).exists() or (ROOT / "src/treadle" / path).exists()]
    assert [path for path in paths if path not in found and not path.startswith(("runs/", "RUN/"))] == []


def test_every_page_has_a_row_in_the_index():
    rows = re.findall(r"^\| \[.+?\]\((.+?)\)", (ROOT / "docs/index.md").read_text(), re.MULTILINE)
    pages = {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}
    assert pages - set(rows) == {"index.md"}, "Add a row to docs/index.md, from which the site's menu is made."


def test_every_public_name_is_on_the_python_page():
    python = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in treadle.__all__ if not re.search(rf"\b{name}\b", python)] == []


def test_every_page_of_flags_is_up_to_date():
    pages = runpy.run_path(str(ROOT / "docs/tools/write_flags.py"))["pages"]()
    stale = [page.name for page, text in pages.items() if page.read_text() != text]
    assert stale == [], "Rewrite them with `make docs`, or with `python docs/tools/write_flags.py`."


def test_the_site_builds_and_loads_nothing_from_another_host(tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    loads_from_outside = re.compile(r'<(?:script|link|img|iframe)\b[^>]*="(?:https?:)?//')
    assert [page.name for page in tmp_path.rglob("*.html") if loads_from_outside.search(page.read_text())] == []
