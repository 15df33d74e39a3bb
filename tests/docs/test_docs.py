"""The README's examples run, and what the docs link to or name exists."""

import re
import subprocess
import sys
from pathlib import Path

import click
import pytest
from markdown_it import MarkdownIt

from deadreckon.cli.main import cli
from deadreckon.config import settings
from support.docs import MANUAL, ROOT, blocks, code_in
from support.rig import ledger
from support.scripts import DONE, write

PAGES = [*MANUAL, ROOT / "tests/README.md"]


def anchors(tokens):
    titles = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(tokens):
    inline = [child for token in tokens for child in token.children or ()]
    return [each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")]


def test_every_link_and_anchor_leads_somewhere():
    parsed = {page: MarkdownIt().parse(page.read_text()) for page in [*PAGES, ROOT / "CHANGELOG.md"]}
    for page, tokens in parsed.items():
        for link in (link for link in links(tokens) if "://" not in link):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(parsed[target]), f"{page.name}: {link}"
    index = ROOT / "docs/README.md"
    assert {index, *(index.parent / link for link in links(parsed[index]))} == set(ROOT.glob("docs/**/*.md"))


def test_the_pages_that_the_code_cites_exist():
    search = ["git", "grep", "-IohE", r"\bdocs/[a-z/-]+\.md", "--", ".", ":!tests", ":!*/comparison.md"]
    cited = set(subprocess.check_output(search, cwd=ROOT, text=True).split())

    assert cited and [page for page in cited if not (ROOT / page).exists()] == []


def flags(command):
    context = click.Context(command)
    own = {flag for each in command.get_params(context) for flag in each.opts + each.secondary_opts}
    names = command.list_commands(context) if isinstance(command, click.Group) else ()
    return own.union(*(flags(command.get_command(context, name)) for name in names))


def test_the_commands_flags_and_tests_that_the_docs_name_exist():
    context = click.Context(cli)
    for page in PAGES:
        text = page.read_text()
        for name, rest in re.findall(
            r"(?:`|^|^\$ |uv run )deadreckon (?!repository 1)([a-z-]+)\b([^`#|\n]*)", code_in(text), re.M
        ):
            command = cli.get_command(context, name)
            assert command, f"{page.name}: {name}"
            inner = re.findall(r" -- (run|start) ", rest)  # which a schedule is to do
            known = flags(command).union(*(flags(cli.get_command(context, each)) for each in inner))
            assert set(re.findall(r" (--[a-z-]+)", rest)) <= known, f"{page.name}: {name}{rest}"
        for name in re.findall(r"`(?:tests/)?(test_\w+)(?:\.py)?`", text):
            assert any(ROOT.glob(f"tests/**/{name}.py")), f"{page.name}: {name}"


def test_the_reference_names_every_command_and_setting():
    page = "".join((ROOT / f"docs/reference/{name}.md").read_text() for name in ("commands", "settings"))
    named = set(re.findall(r"`\[?([\w-]+)", page))
    context = click.Context(cli)
    shown = [name for name in cli.list_commands(context) if not cli.get_command(context, name).hidden]
    assert {*shown, *settings.NAMES} <= named


def shell(rig, commands, status=0):
    path = f"{Path(sys.executable).parent}:{rig.env['PATH']}"
    return rig.launch(["sh", "-ec", f"{commands}\nexit"], {"PATH": path}).wait(status)


@pytest.mark.slow
def test_the_readmes_own_loop(rig):
    (rig.root / "loop.py").write_text(blocks("README.md", "python")[0])

    first, second = (shell(rig, "python loop.py").out for _ in range(2))

    assert "Nightly is red" in first and second == first


@pytest.mark.slow
def test_the_readmes_real_model(rig, model):
    model.script = [write("count.py", "print(1)"), DONE]
    commands = blocks("README.md", "sh")[1]
    # To us the stand-in is a gateway, and not OpenAI itself.
    assert "--model openai-responses:NAME" in shell(rig, commands, status=1).err
    shell(rig, commands.replace("--model openai:", "--model openai-responses:"))

    assert (rig.root / "counter/count.py").read_text() == "print(1)"
    assert ledger(rig.show("count-1")) == [("write_file", "confirmed", 1)]
