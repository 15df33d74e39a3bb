import pytest

SETUPS = ("plain", "tokens", "tls", "s3", "tokens+tls+s3")


def pytest_generate_tests(metafunc):
    """A test with a `desk` runs in each set-up. The one that its mark `in_ci` names is also slow."""
    if "desk" in metafunc.fixturenames:
        in_ci = [mark.args[0] for mark in metafunc.definition.iter_markers("in_ci")]
        marks = {name: [pytest.mark.matrix, *[pytest.mark.slow] * (name in in_ci)] for name in SETUPS}
        metafunc.parametrize("desk", [pytest.param(name, marks=marks[name]) for name in SETUPS], indirect=True)


@pytest.fixture
def desk(request, rig):
    from support.browser import Desk

    parts = request.param.split("+")
    return Desk(rig, parts, request.getfixturevalue("s3_server") if "s3" in parts else None)
