"""MkDocs calls these hooks. They take the site's menu from index.md, and make links to files outside docs/ work.

A page links to an example or a recipe by its relative path, so that it reads well as a plain file. On the site, each
such file gets a page of its own under repository/.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
OUTSIDE = "repository/"
DOWNLOADS = (".ipynb", ".png", ".jpg")  # these are copied as they are
# The first two alternatives match code, so that nothing inside it is taken for a link.
LINK = re.compile(r"^(`{3,}).*?^\1$|`[^`\n]*`|\]\((?P<path>[^)\s#:]+)(?P<anchor>#[^)\s]*)?\)", re.MULTILINE | re.DOTALL)


def on_config(config: MkDocsConfig) -> None:
    """Make a section of the menu from each heading of index.md, and an entry from each row's first link."""
    config.nav = [{"Home": "index.md"}]
    section = config.nav
    for line in (DOCS / "index.md").read_text().splitlines():
        if line.startswith("## "):
            section = []
            config.nav.append({line.removeprefix("## "): section})
        elif row := re.match(r"\| \[(.+?)\]\((.+?)\)", line):
            section.append({row[1]: _address_of((DOCS / row[2]).resolve())})


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add each file outside docs/ that a page links to, and the files that those link to in turn."""
    unread = [DOCS / page.src_uri for page in files.documentation_pages()]
    while unread:
        page = unread.pop()
        for link in LINK.finditer(page.read_text()):
            if not link["path"]:
                continue
            target = (page.parent / link["path"]).resolve()
            if not target.exists() or _address_of(target) in files.src_uris:
                continue  # MkDocs itself reports a link to a missing file.
            files.append(File.generated(config, _address_of(target), content=_content_of(target)))
            if target.suffix == ".md":
                unread.append(target)


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point each relative link to its file's place on the site."""
    address = page.file.src_uri
    if address.startswith(OUTSIDE):
        source = ROOT / address.removeprefix(OUTSIDE)
        page.meta["search"] = {"exclude": True}
    else:
        source = DOCS / address

    def moved(link: re.Match[str]) -> str:
        if not link["path"]:
            return link[0]
        target = _address_of((source.parent / link["path"]).resolve())
        return f"]({posixpath.relpath(target, posixpath.dirname(address) or '.')}{link['anchor'] or ''})"

    # MkDocs reads Markdown inside an HTML element only if it is asked to.
    markdown = markdown.replace("<details>", "<details markdown>")
    return LINK.sub(moved, markdown)


def _address_of(file: Path) -> str:
    """Return the path under which MkDocs knows a file of the repository."""
    if file.is_relative_to(DOCS) and not file.is_relative_to(DOCS / "tools"):
        return file.relative_to(DOCS).as_posix()
    address = OUTSIDE + file.relative_to(ROOT).as_posix()
    if file.suffix in (".md", *DOWNLOADS):
        return address
    return f"{address}.md"


def _content_of(file: Path) -> str | bytes:
    if file.suffix in (".md", *DOWNLOADS):
        return file.read_bytes()
    if file.is_dir():
        text = "\n".join(sorted(child.name for child in file.iterdir()))
    else:
        text = file.read_text().rstrip()
    language = file.suffix.removeprefix(".") or "text"
    return f"# `{file.relative_to(ROOT)}`\n\n`````{language}\n{text}\n`````\n"
