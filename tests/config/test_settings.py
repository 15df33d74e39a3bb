import pytest

from deadreckon.config import settings
from deadreckon.config.files import decoded
from deadreckon.errors import UsageError
from deadreckon.services.agent.script_model import read_script


@pytest.fixture
def load(tmp_path):
    def load(text, environ=(), encoding="utf-8", **flags):
        (tmp_path / "my.toml").write_text(text, encoding)
        base = {"DEADRECKON_HOME": str(tmp_path / "home"), "DEADRECKON_CONFIG": str(tmp_path / "my.toml")}
        return settings.load(base | dict(environ), **flags)

    return load


def test_flags_then_environment_then_file(load):
    loaded = load(
        "wait = 1\nmax_turns = 1\nmax_tokens = 1", {"DEADRECKON_WAIT": "2", "DEADRECKON_MAX_TURNS": "2"}, wait=3
    )
    assert (loaded.wait, loaded.max_turns, loaded.max_tokens) == (3, 2, 1)


def test_the_environments_token_wins_over_the_files_in_either_form(load, tmp_path):
    (tmp_path / "ada.token").write_text("ada's\n")
    assert load('token = "admin"', {"DEADRECKON_TOKEN_FILE": str(tmp_path / "ada.token")}).token == "ada's"
    assert load('token_file = "ada.token"', {"DEADRECKON_TOKEN": "admin"}).token == "admin"


def test_a_script_that_the_file_names_lies_beside_the_file(load, tmp_path):
    assert load('model = "script:replies.json"').model == f"script:{tmp_path / 'replies.json'}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_ordinary_variations_of_the_files(load, tmp_path, encoding):
    loaded = load('Max-Turns = 5\r\ntools = ["t.py"]\r\n[Policy]\r\nApprovers = ["Zoë"]\r\n', encoding=encoding)
    assert (loaded.max_turns, loaded.tools, loaded.policy.approvers) == (5, (str(tmp_path / "t.py"),), ("Zoë",))

    (tmp_path / "script").write_text('[\r\n{"Text": "é"}, {"Calls": [{"Tool": "a", "Args": {"B": 1}}]}]\r\n', encoding)
    first, second = read_script(tmp_path / "script")
    assert (first.text, second.calls[0].args) == ("é", {"B": 1})


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["max_turns = 5", 'actor = "Zoë"'])
def test_a_file_in_another_encoding_is_refused_with_the_remedy(load, text, encoding):
    with pytest.raises(UsageError, match=r"my\.toml is not UTF-8 text.*Save it as UTF-8"):
        load(text, encoding=encoding)


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_the_line_that_is_not_utf8_is_named(mark):
    with pytest.raises(UsageError, match=r"stdin is not UTF-8 text \(see line 3\)"):
        decoded(mark + b"a\n\n\xe9\n", "stdin")


@pytest.mark.parametrize(
    ("text", "environ", "message"),
    [
        ("max_turn = 5", {}, "Did you mean max_turns"),
        ("max_turns = 0", {}, "max_turns = 0 is not valid"),
        ("wait = nan", {}, "wait = nan is not valid"),
        ("[policy]\naprovers = []", {}, "Did you mean approvers"),
        ('snapshots = "on"', {}, "one of enabled, shadow, disabled"),
        ("wait = ", {}, "not valid TOML"),
        ("", {"DEADRECKON_RETENTION": '{"keep_day": 365}'}, "Did you mean keep_days"),
        ("", {"DEADRECKON_CONNECTIONS": '{"aws": {"revokd_by": "ops"}}'}, "Did you mean revoked_by"),
        ("", {"DEADRECKON_TOKEN_FILE": "/dev/null"}, "holds no token"),
        pytest.param("wait = " + "[" * 2000, {}, "not valid TOML", id="nested too deeply"),
        ("", {"DEADRECKON_WAIT": "soon"}, "DEADRECKON_WAIT"),
        ("", {"DEADRECKON_CONFIG": "/no/such/file"}, "cannot read"),
    ],
)
def test_a_bad_setting_is_named(load, text, environ, message):
    with pytest.raises(UsageError, match=message):
        load(text, environ)
