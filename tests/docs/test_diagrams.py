"""The docs' diagrams are drawn from the tables of transitions. Run with --rewrite to draw them anew."""

import re

import pytest

from deadreckon.projections.state import life, operation
from support.docs import ROOT


@pytest.mark.parametrize(("title", "table"), [("An operation", operation.TRANSITIONS), ("A task", life.TRANSITIONS)])
def test_the_diagram_shows_the_table(title, table, request):
    arrows = [f"    {state} --> {to}: {trigger}\n" for state, row in table.items() for trigger, to in row.items()]
    drawn = f"```mermaid\n%% {title}\nstateDiagram-v2\n    [*] --> {next(iter(table))}\n{''.join(arrows)}```"
    block = re.compile(rf"```mermaid\n%% {title}\n.*?```", re.S)
    (page,) = [page for page in ROOT.glob("docs/**/*.md") if block.search(page.read_text())]
    if request.config.getoption("--rewrite"):
        page.write_text(block.sub(drawn, page.read_text()))
    assert block.findall(page.read_text()) == [drawn]
