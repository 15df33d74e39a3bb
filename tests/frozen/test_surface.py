"""Nothing that a program can rely on is removed or changed."""

import copy
import shutil

import pytest

import deadreckon
from deadreckon.cli.main import cli
from deadreckon.schemas.events import BODIES
from frozen import surface

IMPORTS_FRAMEWORKS = {"adapter"}


def test_the_public_surface_is_as_it_was_pinned():
    surface.check(surface.SECTIONS.keys() - IMPORTS_FRAMEWORKS)


@pytest.mark.slow
def test_the_adapters_are_as_they_were_pinned():
    surface.check(IMPORTS_FRAMEWORKS)


def test_no_pinned_line_escapes_the_check():
    assert {line.partition(" ")[0] for line in surface.PINNED.read_text().splitlines()} == surface.SECTIONS.keys()


@pytest.fixture
def pinned(tmp_path):
    return shutil.copyfile(surface.PINNED, tmp_path / "surface.txt")


def drop_a_flag(monkeypatch):
    run = cli.get_command(None, "run")
    monkeypatch.setattr(run, "params", [each for each in run.params if "--strict" not in each.opts])


def demand_a_flag(monkeypatch):
    run = cli.get_command(None, "run")
    demanded = copy.copy(next(each for each in run.params if "--id" in each.opts))
    demanded.opts, demanded.required = ["--reason"], True
    monkeypatch.setattr(run, "params", [*run.params, demanded])


def rename_an_argument(monkeypatch):
    monkeypatch.setattr(deadreckon.BlockingClient, "get", lambda self, name: None)


def drop_an_event(monkeypatch):
    monkeypatch.setattr(surface, "BODIES", {name: kind for name, kind in BODIES.items() if name != "job_ended"})


@pytest.mark.parametrize(
    ("change", "section", "named"),
    [
        (drop_a_flag, "command", "deadreckon run --strict"),
        (demand_a_flag, "command", "deadreckon run requires: <1>"),
        (rename_an_argument, "python", r"BlockingClient.get\(task_id\)"),
        (drop_an_event, "wire", "event job_ended"),
    ],
)
def test_a_breaking_change_is_named_and_cannot_be_pinned(monkeypatch, pinned, change, section, named):
    change(monkeypatch)

    with pytest.raises(AssertionError, match=f"(?s)gone or changed.*{named}"):
        surface.check([section], pinned)
    with pytest.raises(SystemExit, match=named):
        surface.update([section], pinned)

    assert pinned.read_text() == surface.PINNED.read_text()


def test_an_addition_asks_only_for_an_update(monkeypatch, pinned):
    monkeypatch.setattr(deadreckon.BlockingClient, "get", lambda self, task_id, *, note=False, unshown=1: None)

    with pytest.raises(AssertionError, match=rf"(?s){surface.UPDATE}.*get\(note\) by name = False"):
        surface.check(["python"], pinned)
    surface.update(["python"], pinned)

    surface.check(["python"], pinned)
    assert set(pinned.read_text().splitlines()) > set(surface.PINNED.read_text().splitlines())
    assert "unshown" not in pinned.read_text()
