import pytest
from msgspec.structs import replace

from deadreckon.projections.decide import hosts, tightening
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Host, HostLookup, Policy

API = Address("api.example.com:443")
LOOKUP = HostLookup(url="https://api.example.com/?key={key}", headers={"Authorization": "${KEY}"}, receipts="data")
KEYED = Host("Key", 600, LOOKUP, 60)


def in_force(old, new):
    return hosts.contract(tightening.policy(Policy(hosts=old), Policy(hosts=new), ()), API)


@pytest.mark.parametrize(
    "change",
    [
        {"key_header": "Other"},
        {"lookup": replace(LOOKUP, headers={})},
        {"lookup": replace(LOOKUP, receipts="errors")},
        {"settle_within": 1},
    ],
)
def test_a_change_to_one_term_of_a_key_or_a_lookup_withholds_them_all(change):
    assert in_force({"api.example.com": KEYED}, {"api.example.com": replace(KEYED, **change)}) == Host()


def test_dropping_an_entry_does_not_bring_in_the_terms_of_a_wider_one():
    wide = {"*.example.com": replace(KEYED, key_ttl=86_400)}
    assert in_force(wide | {"api.example.com": Host(key_ttl=60)}, wide).key_ttl is None


def test_what_only_tightens_is_in_force_at_once():
    old = Policy(hosts={"api.example.com": replace(KEYED, reads=("/a", "/b"), scratch=True), "db": Host(tunnel=True)})
    new = Policy(deny_hosts=("x",), hosts={"api.example.com": replace(KEYED, reads=("/a",), approval=("DELETE",))})
    assert tightening.policy(old, new, ()) == new


def test_what_loosens_is_not():
    old = Policy(deny_hosts=("x",), hosts={"api.example.com": Host(approval=("DELETE",))})
    new = Policy(hosts={"*": replace(KEYED, reads=("*",), tunnel=True, scratch=True)})
    kept = tightening.policy(old, new, ())
    assert (kept.deny_hosts, hosts.contract(kept, API)) == (("x",), Host(approval=("DELETE",)))
