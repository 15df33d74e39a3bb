"""The hint about a command's request names lines of `[hosts]`. With those very lines, the same fault asks nobody."""

import re
import tomllib

import pytest
from msgspec.structs import replace
from transcripts.test_command_transcripts import Player

from deadreckon.projections.views import toml_text
from support import holders
from support.bench import simulate

LOOKUP = {"url": "https://api/sent", "match": ["to"]}
MAIL = 'POST api/boxes/41/mail {"to":"a"}'


def joined(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: joined(old.get(name), each) for name, each in new.items()}


def suggested(item):
    """The lines in `toml`, unless those are the offer of scratch."""
    if "scratch" not in item.toml:
        return tomllib.loads(item.toml)
    *lines, header = re.findall("`(.*?)`", item.hint)[:3]
    return tomllib.loads("\n".join([header, *lines]))


@pytest.mark.parametrize(
    ("route", "faults", "term"),
    [
        ({}, "503", "errors"),
        pytest.param({}, "reply lost", "key_header", marks=pytest.mark.slow),
        pytest.param({"idempotent": True}, "reply lost, 409", "already-done", marks=pytest.mark.slow),
        pytest.param({"lookup": LOOKUP}, "500 before", "settle_within", marks=pytest.mark.slow),
    ],
)
def test_with_the_lines_that_are_suggested_the_same_fault_asks_nobody(tmp_path, route, faults, term):
    outcomes = []

    def run(folder, settings):
        async def story(bench):
            bench.settings = replace(bench.settings, config=bench.config)
            player = Player(bench, holders.Agent)
            bench.config.write_text("\n".join(toml_text.lines(settings)))
            await player.step("web", faults)
            tries = 3 if "lookup" in route else 2  # the second is held until the lookup's verdict
            for command in (*[MAIL] * tries, "POST api/other b"):
                await player.step("shell", command)
            await player.run("")
            effects = [each.request.body for each in player.hosts.arrivals if each.is_effect]
            outcomes.append((bench.standing.status, bench.inbox, effects))

        simulate(tmp_path / folder, story)
        return outcomes[-1]

    settings = {"hosts": {"api": {"routes": {"POST /boxes/{box}/mail": route}}}} if route else {}
    status, [item], _ = run("before", settings)
    lines = suggested(item)

    assert status == "needs_decision" and term in str(lines) and "scratch" not in str(lines)
    assert "If nothing at api:443 needs settling" in item.hint
    assert run("after", joined(settings, lines)) == ("completed", [], ['{"to":"a"}', "b"])
