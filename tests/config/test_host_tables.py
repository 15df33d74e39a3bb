"""`[hosts]` tables as people type them. Each rule either holds or is refused with the remedy."""

import re

import pytest

from deadreckon.config.settings import read_file
from deadreckon.errors import UsageError
from deadreckon.gateway.routes import parse_target
from deadreckon.projections.decide import hosts
from deadreckon.schemas.gateway import Address

LOOKUP = '[hosts.shop]\nkey_header = "Key"\nlookup.url = '
ROUTE = '[hosts.shop.routes."POST /mail"]\n'
BY_CONTENT = f"{ROUTE}lookup.match = ['to']\nlookup.url = "


@pytest.fixture
def policy(tmp_path):
    def read(text):
        (tmp_path / "deadreckon.toml").write_text(text, encoding="utf-8")
        return read_file(tmp_path / "deadreckon.toml")["policy"]

    return read


def address(authority):
    return Address(parse_target(authority.encode(), 443).name)


@pytest.mark.parametrize(
    ("typed", "reached"),
    [
        ("API.Example.com", "api.example.com"),
        ("example.com.", "example.com:80"),
        ("*.example.com:*", "a.b.example.com"),
        ("127.0.0.1:8000", "localhost:8000"),
        ("[::1]", "127.0.0.1"),
        ("[2001:DB8::1]:443", "[2001:db8:0::1]"),
        ("192.0.2.*", "192.0.2.7"),
        ("*", "example.com"),
    ],
)
def test_a_name_matches_what_it_means(policy, typed, reached):
    assert hosts.is_denied(policy(f'[policy]\ndeny_hosts = ["{typed}"]'), address(reached))


@pytest.mark.parametrize(
    ("typed", "remedy", "reached"),
    [
        (".example.com", "*.example.com", "api.example.com"),
        ("0.0.0.0:8000", "localhost:8000", "0.0.0.0:8000"),
        ("127.0.0.*", "localhost", "127.0.0.1"),
        ("[2001:0db8:0::1]:443", "[2001:db8::1]:443", "[2001:0db8:0::1]"),
        ("[::ffff:192.0.2.7]", "192.0.2.7", "[::ffff:192.0.2.7]"),
        ("bücher.example", "xn--bcher-kva.example", "xn--bcher-kva.example"),
    ],
)
def test_a_name_that_would_match_nothing_is_refused_with_one_that_does(policy, typed, remedy, reached):
    for text in (f'[policy]\ndeny_hosts = ["{typed}"]', f'[hosts."{typed}"]\napproval = true'):
        with pytest.raises(UsageError, match=re.escape(f'Write "{remedy}".')):
            policy(text)
    assert hosts.is_denied(policy(f'[policy]\ndeny_hosts = ["{remedy}"]'), address(reached))


@pytest.mark.parametrize(
    "typed",
    ["https://example.com", "example.com/v1", "a..b", "db:99999", "db:080", "[1:2]", "192.0.2.0/24", "unix:~/d.sock"],
)
def test_what_is_no_name_is_refused(policy, typed):
    with pytest.raises(UsageError, match="does not name a host"):
        policy(f'[hosts."{typed}"]\napproval = true')


@pytest.mark.parametrize(
    ("typed", "method", "path"),
    [
        ("true", "DELETE", "/a"),
        ('"post /v1/charges/"', "POST", "/v1/charges"),
        ('["/admin/*"]', "PUT", "/admin/a/b"),
        ('["PURGE"]', "PURGE", "/a"),
        ('["POST /projects/shop%2Fweb/merge"]', "POST", "/projects/shop%2fweb/merge"),
        ('["PUT /café/*"]', "PUT", "/caf%C3%A9/menu"),
        ('["PUT /caf%C3%A9/*"]', "PUT", "/café/menu"),
        ('["POST /v1//charges"]', "POST", "/v1//charges"),
        ('["POST /jobs/*:cancel"]', "POST", "/jobs/7:cancel"),
    ],
)
def test_a_route_matches_what_it_means(policy, typed, method, path):
    routes = policy(f"[hosts.shop]\napproval = {typed}").hosts["shop"].approval
    assert hosts.on_route(routes, method, path)
    assert hosts.on_route(routes, "POST", "/other") == (typed == "true")


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        *[
            (f'[hosts.shop]\napproval = ["POST /charges/{each}/refund"]', 'Write "POST /charges/*/refund"')
            for each in ("{id}", ":id", "<id>", "[id]", "${ID}", "{{id}}")
        ],
        *[
            (f'[hosts.shop]\napproval = ["{each}"]', "is not a route")
            for each in ("PSOT /a", "push /shop.git", "POST a", "POST /a?b=1", "POST https://shop/a", "git push")
        ],
        ("[hosts.api.example.com]\nscratch = true", "needs quotes"),
        ("[policy.hosts.shop]\nscratch = true", "outside [policy]"),
        ("[[hosts]]\nname = 'shop'", "a table for each host"),
        ("[hosts.shop]\napprovals = true", "Did you mean approval?"),
        ("[hosts.shop]\nsettle_within = 5", "Add lookup, or drop it"),
        ('[hosts.shop]\nlookup.url = "https://shop/?key={key}"', "in key_header"),
        (f'{LOOKUP}"https://me:pw@shop/"', "hold no login"),
        (f'{LOOKUP}"https://shop/?key={{key}}&api_key=abc"', 'api_key in url as "${VARIABLE}"'),
        (f'{LOOKUP}"https://shop/"\nlookup.headers = {{ Authorization = "Bearer abc" }}', '"${VARIABLE}"'),
        (f'{LOOKUP}"https://shop/all"', "could match anything"),
        (f'{LOOKUP}"https://shop/?to={{arguments.to}}"', 'Put this lookup in [hosts."shop".routes."POST /v1/charges"]'),
        (f'{ROUTE}lookup.url = "https://shop/?to={{arguments.to}}"', "could match anything"),
        (f'{ROUTE}lookup = {{ url = "https://shop/", match = {{ state = "sent" }} }}', "could match anything"),
        (f'{ROUTE}lookup = "https://shop/"', "lookup must be a table"),
        (f"{ROUTE}lookup = true", "lookup must be a table"),
        (
            f'{ROUTE}batch = "rows"\nlookup = {{ url = "https://shop/", match = {{ a = "{{arguments.a}}" }} }}',
            "items apart",
        ),
        *[
            (f"{BY_CONTENT}'{each}'", "no placeholder before its path")
            for each in (
                "https://{arguments.to}/",
                "https://shop{arguments.to}",
                "https://shop:{key}/",
                "{arguments.to}",
            )
        ],
        (f"{BY_CONTENT}'https://shop/{{to}}'", "Write {key}, {arguments.NAME}"),
        (f"{BY_CONTENT}'https://shop/?in=#{{arguments.to}}'", "Write %23"),
        (f"{BY_CONTENT}'https://shop/'\nlookup.headers.Accept = '{{arguments.to}}'", "has a placeholder"),
        (f"{ROUTE}settle_within = 5", "Add lookup, or drop it"),
        (f"{ROUTE}when = {{ arguments.a = 1, repeatable = true }}", "are for tools"),
        (f"{ROUTE}errors = {{ means = 'try-later' }}", "would fit every answer"),
        (f"{ROUTE}idempotant = true", """[hosts."shop".routes."POST /mail"]: there is no setting 'idempotant'"""),
        ("[hosts.shop]\nidempotent = true", "belongs to a route"),
        ("[hosts.shop]\nroutes = ['POST /a']", "a table for each route"),
        ('[hosts.shop.routes."/mail"]', "a method and a path"),
        ('[hosts.shop.routes."POST /mail/:id"]', "would match no request"),
        ('[hosts.shop.routes."POST /{id}/{id}"]', "Give each its own"),
        ('[hosts.localhost]\nscratch = true\n[hosts."127.0.0.1:80"]\nscratch = false', "cannot make an exception"),
        ('[hosts."*:443"]\ntunnel = true\n[hosts."shop.example"]\ntunnel = false', "cannot make an exception"),
    ],
)
def test_a_rule_that_would_not_hold_is_refused_with_the_remedy(policy, text, remedy):
    with pytest.raises(UsageError, match=re.escape(remedy)):
        policy(text)


@pytest.mark.parametrize(
    "text",
    [
        f'{LOOKUP}"https://shop/?idempotency_key={{key}}&token=${{TOKEN}}&limit=5"',
        f"{BY_CONTENT}'https://${{SHOP}}?to={{arguments.to}}&token=${{TOKEN}}'",
        f"{LOOKUP}'https://shop/'\nlookup.match = {{ 'meta.key' = '{{key}}' }}",
        '[hosts."db:5432"]\nscratch = true\n[hosts."db:5433"]\nscratch = false',
        '[hosts.db]\nscratch = false\n[hosts."db:5432"]\nscratch = true',
        '[hosts."unix:///run/docker.sock"]\nscratch = true',
    ],
)
def test_what_only_resembles_a_mistake_is_taken(policy, text):
    assert len(policy(text).hosts) == text.count("[hosts")
