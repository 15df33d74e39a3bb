"""Contracts in Python against a service that cooperates as little as real ones do. Its record is the judge."""

import anyio
import pytest

from deadreckon import AlreadyDone, Call, Uncertain, tool
from deadreckon.client.control import ControlClient
from deadreckon.errors import Refused, UsageError
from deadreckon.schemas.work import Fork
from support.awkward import READING, bulk_sender, post_office
from support.bench import simulated
from support.scripts import DONE, use

ASKS = "needs_decision"
ANN = "ann@example.com"
MAILS = [{"to": ANN, "subject": subject} for subject in "abcd"]


def mail(subject="hello", to=ANN, **more):
    return use("send", to=to, subject=subject, **more)


def sender(office, *, settle_within=120, when=None, keeps_ids=True, **matching):
    @tool(settle_within=settle_within, when=when, **READING)
    async def send(call: Call, to: str, subject: str):
        answer = office.send(to, call.key, subject=subject)
        return answer if keeps_ids or not answer["ok"] else "sent"

    @send.lookup(**{"match": ["to", "subject"]} | matching)
    async def sent(to: str):
        return office.search(to.lower())

    return send


@pytest.mark.parametrize(
    ("faults", "status", "ledger", "effects"),
    [
        (["429"], "completed", ("confirmed", 2), 1),
        (["400"], "completed", ("failed", 1), 0),
        (["500 after"], ASKS, ("unknown", 1), 1),
    ],
)
@simulated
async def test_an_error_means_what_the_contract_says(bench, faults, status, ledger, effects):
    office = post_office(bench, *faults)

    @tool(effect="external", **READING)
    async def send(to: str, subject: str):
        return office.send(to, subject=subject)

    assert await bench.run([mail(), DONE], send) == status
    assert (bench.ledger, len(office.effects)) == ([("send", *ledger)], effects)


@pytest.mark.parametrize("raises", [False, True])
@simulated
async def test_already_done_confirms_a_resend_and_is_no_second_effect(bench, raises):
    office = post_office(bench, "500 after")

    @tool(idempotent=True, **READING)
    async def recall(id: str):
        answer = office.recall(id)
        if raises and answer["error"]["status"] == 409:
            raise AlreadyDone("it was already recalled")
        return answer

    assert await bench.run([use("recall", id="m1"), DONE], recall) == "completed"
    assert (bench.ledger, office.effects) == ([("recall", "confirmed", 2)], ["recall m1"])
    assert bench.results()[0].endswith("[op-1 happened: the service says that it was already done]")


@pytest.mark.parametrize("matching", [{}, {"time": "sent"}, {"id": "none"}])
@pytest.mark.parametrize(("fault", "requests"), [("500 before", 2), ("500 after", 1)])
@simulated
async def test_yesterdays_mail_is_no_receipt(bench, matching, fault, requests):
    office = post_office(bench, fault, lag=100)
    office.add(ANN, "hello", age=86_400)

    assert await bench.run([mail(to=ANN.upper()), DONE], sender(office, **matching)) == "completed"
    assert (await bench.last_checks(), office.effects, len(office.requests)) == ("completed", ["hello"], requests)
    assert '"m2"' in bench.results()[0]


@pytest.mark.parametrize("fault", ["500 before", "500 after"])
@simulated
async def test_our_previous_mail_is_no_receipt_though_the_lag_hid_it(bench, fault):
    office = post_office(bench, None, fault, lag=100)

    assert await bench.run([mail(), mail(repeat_of="op-1"), DONE], sender(office)) == "completed"
    assert (await bench.last_checks(), office.effects) == ("completed", ["hello", "hello"])
    assert '"m2"' in bench.results()[1]


@pytest.mark.parametrize(("fault", "status", "effects"), [("500 before", ASKS, 1), ("500 after", "completed", 2)])
@simulated
async def test_an_entry_that_may_be_another_operations_is_neither_receipt_nor_absence(bench, fault, status, effects):
    office = post_office(bench, None, fault, lag=100)

    assert await bench.run([mail(), mail(repeat_of="op-1"), DONE], sender(office, keeps_ids=False)) == status
    assert (len(office.effects), len(office.requests)) == (effects, 2)


@pytest.mark.parametrize(("age", "status", "effects"), [(90, "completed", 1), (20, ASKS, 0)])
@simulated
async def test_a_strangers_mail_that_the_lag_hid_is_told_by_its_time(bench, age, status, effects):
    office = post_office(bench, "500 before", lag=100)
    office.add(ANN, "hello", age=age)

    assert await bench.run([mail(), DONE], sender(office, time="sent")) == status
    assert len(office.effects) == effects
    assert all("nothing proves whether it is from this call" in item.text for item in bench.inbox)


@pytest.mark.parametrize(("matching", "status"), [({}, ASKS), ({"time": "sent"}, "completed")])
@simulated
async def test_if_the_look_before_fails_only_a_time_can_prove_age(bench, matching, status):
    office = post_office(bench, "500 before")
    office.add(ANN, "hello", age=86_400)
    search, office.search = office.search, lambda to: search(to) if office.requests else 1 / 0

    assert await bench.run([mail(), DONE], sender(office, **matching)) == status
    assert len(office.effects) == (status == "completed")


@simulated
async def test_a_field_that_the_listing_lacks_never_leads_to_a_resend(bench):
    office = post_office(bench, "500 after")

    assert await bench.run([mail(), DONE], sender(office, match={"title": "{arguments.subject}"})) == ASKS
    assert len(office.requests) == 1 and "lacks a field" in bench.inbox[0].text


@simulated
async def test_a_list_that_has_moved_on_proves_no_absence(bench):
    office = post_office(bench, "500 after", lag=100)
    office.add(ANN, "old", age=86_400)
    send, search, office.search = office.send, office.search, lambda to: search(to)[:2]
    office.send = lambda *given, **named: [send(*given, **named), office.add(ANN, "x"), office.add(ANN, "y")][0]

    assert await bench.run([mail(), DONE], sender(office)) == ASKS
    assert len(office.requests) == 1 and "may be cut short" in bench.inbox[0].text


@pytest.mark.parametrize(("fault", "status", "effects"), [("500 before", ASKS, 0), ("500 after", "completed", 1)])
@simulated
async def test_a_lookup_with_no_key_and_no_match_is_not_fooled_either(bench, fault, status, effects):
    office = post_office(bench, fault)
    office.add(ANN, "hello", age=86_400)
    send = sender(office)

    @send.lookup
    async def sent(to: str, subject: str):
        return [each for each in office.search(to) if each["subject"] == subject]

    assert await bench.run([mail(), DONE], send) == status
    assert (await bench.last_checks(), len(office.effects)) == (status, effects)


@simulated
async def test_a_held_twin_is_shown_the_receipt_and_needs_repeat_of(bench):
    office = post_office(bench, "500 after", lag=100)
    script = [
        mail(),
        mail("hello again"),
        mail("hello again"),
        mail("hello again", repeat_of="op-1"),
        mail("bye"),
        DONE,
    ]
    assert await bench.run(script, sender(office, settle_within=None)) == ASKS
    await bench.command("stop")
    await bench.command("send", text="go on")
    await bench.until(lambda task: len(task.ledger.operations) == 2)
    await anyio.sleep(100)
    await bench.until(lambda task: task.life.is_closed)

    assert office.effects == ["hello", "hello again", "bye"]
    assert [state for _, state, _ in bench.ledger] == ["confirmed", "cancelled", "cancelled", "confirmed", "confirmed"]
    assert all('repeat_of="op-1"' in result and '"m1"' in result for result in bench.results()[1:3])


@simulated
async def test_the_calls_of_one_reply_are_no_twins(bench):
    office = post_office(bench, "500 after", lag=100)

    await bench.run([{"calls": [*mail("a")["calls"], *mail("b")["calls"]]}, mail("c"), DONE], sender(office))
    assert office.effects == ["a", "b", "c"]


@pytest.mark.parametrize(("mails", "rest"), [(MAILS, MAILS[2:]), ([MAILS[0]] * 4, [MAILS[0]] * 2)])
@simulated
async def test_only_the_rest_of_a_batch_is_sent(bench, mails, rest):
    office = post_office(bench, "half", lag=30)
    office.add(ANN, "d", age=86_400)

    assert await bench.run([use("send_many", mails=mails), DONE], bulk_sender(office, settle_within=60)) == "completed"
    assert (await bench.last_checks(), office.effects) == ("completed", [each["subject"] for each in mails])
    assert office.requests[1] == {"mails": rest} and "All 4 items of op-1 happened" in bench.results()[0]


@simulated
async def test_a_batch_that_is_halved_again_and_again_across_a_crash(bench):
    office = post_office(bench, "half", "half", "500 after")
    await bench.submit([use("send_many", mails=MAILS), DONE], bulk_sender(office, settle_within=60))
    await bench.start_worker()
    bench.kill_at("before", "operation_unknown", 2)
    await bench.death()

    assert (await bench.restart(), office.effects) == ("completed", list("abcd"))
    assert [len(each["mails"]) for each in office.requests] == [4, 2, 1]


@simulated
async def test_a_person_can_say_partly(bench):
    office = post_office(bench, "half")
    assert await bench.run([use("send_many", mails=MAILS), DONE], bulk_sender(office, has_lookup=False)) == ASKS
    for items, remedy in [((), "Name those"), ((0, 1), "items 1 to 4"), ((1, 2, 3, 4), "--as happened")]:
        with pytest.raises(UsageError, match=remedy):
            await bench.command("resolve", op="op-1", verdict="partly", items=items, note="looked")
    await bench.command("resolve", op="op-1", verdict="partly", items=(1, 2), retry=True, note="looked")

    assert (await bench.rest(), office.effects) == ("completed", list("abcd"))


@simulated
async def test_a_batch_that_ends_half_done_is_told_as_such_and_not_sent_whole_again(bench):
    office = post_office(bench, "half")
    script = [use("send_many", mails=MAILS), use("send_many", mails=MAILS), use("send_many", mails=MAILS[2:]), DONE]
    assert await bench.run(script, bulk_sender(office)) == ASKS
    with pytest.raises(Refused, match="these happened: 1-2"):
        await bench.command("resolve", op="op-1", verdict="not-happened", retry=True, note="looked")
    await bench.command("resolve", op="op-1", verdict="partly", note="looked")

    assert (await bench.rest(), office.effects) == ("completed", list("abcd"))
    assert all("these happened: 1-2" in result for result in bench.results()[:2])


@simulated
async def test_a_batch_goes_whole_while_the_service_knows_its_key(bench):
    office = post_office(bench, "half", "500 before")
    await bench.run([use("send_many", mails=MAILS), DONE], bulk_sender(office, key_ttl=600, max_attempts=2))

    assert [len(each["mails"]) for each in office.requests] == [4, 4]


@simulated
async def test_the_last_check_comes_after_the_lag_and_the_answer_does_not_wait(bench):
    office = post_office(bench, "twice", lag=100)

    assert await bench.run([mail(), DONE], sender(office)) == "completed"
    assert bench.world.machine.now() < bench.task.created_at + 5
    bench.worker.kill()
    assert await bench.last_checks() == "completed_with_doubts"
    assert [item.kind for item in bench.inbox] == ["duplicate"]


@simulated
async def test_a_pool_makes_the_last_check_after_its_workers_were_replaced(bench):
    office = post_office(bench, "twice", lag=100)
    await bench.submit([mail("so long that it lies in the store " * 2000), DONE], pool="p")
    first = await bench.join_pool("a", sender(office))
    assert await bench.rest() == "completed"
    await bench.until(lambda task: task.leases.current is None)
    first.kill()
    await bench.join_pool("b", sender(office))
    await bench.join_pool("c", sender(office))
    await bench.until(lambda task: task.ledger.doubts or len(task.ledger.operations["op-1"].lookups) > 1)
    await anyio.sleep(300)

    assert (bench.standing.status, len(bench.holders())) == ("completed_with_doubts", 1)
    assert bench.types().count("lookup_finished") == 2


@pytest.mark.parametrize(("to", "status", "requests"), [("keyed@example.com", "completed", 2), (ANN, ASKS, 1)])
@simulated
async def test_a_key_that_is_honoured_for_one_value_of_an_argument(bench, to, status, requests):
    office = post_office(bench, "500 after")

    @tool(when=[{"arguments": {"to": "keyed@example.com"}, "key_ttl": 600}], **READING)
    async def send(call: Call, to: str, subject: str):
        return office.send(to, call.key, subject=subject)

    assert await bench.run([mail(to=to), DONE], send) == status
    assert (len(office.requests), office.effects) == (requests, ["hello"])


@pytest.mark.parametrize(
    ("arguments", "status"),
    [({"to": "staging"}, "completed"), ({"to": "Production"}, ASKS), ({}, ASKS)],
)
@pytest.mark.parametrize("padding", [0, 100_000])
@simulated
async def test_an_approval_that_depends_on_an_argument(bench, arguments, status, padding):
    @tool(effect="external", when=[{"arguments": {"to": "production"}, "approval": True}])
    async def deploy(notes: str, to: str = "production"):
        return "ok"

    expected = ASKS if padding else status
    assert await bench.run([use("deploy", notes="x" * padding, **arguments), DONE], deploy) == expected


@simulated
async def test_a_call_that_only_reads_is_neither_guarded_nor_left_unknown(bench):
    calls = []

    @tool(when=[{"arguments": {"method": ["GET", "HEAD"]}, "effect": "none"}])
    async def request(method: str):
        calls.append(method)
        if len(calls) > 1:
            raise Uncertain("reset")

    await bench.run([*[use("request", method="get")] * 2, use("request", method="POST"), DONE], request)
    assert [state for _, state, _ in bench.ledger] == ["confirmed", "failed", "unknown"]


@simulated
async def test_a_tool_that_takes_any_arguments_follows_a_renamed_field(bench):
    office = post_office(bench, None, "500 after", field="title")

    @tool(settle_within=60, **READING)
    async def send(to: str, **fields: str):
        return office.send(to, **fields)

    @send.lookup(match={"subject": "{arguments.subject|arguments.title}"})
    async def sent(to: str):
        return office.search(to)

    script = [mail(), use("send", to=ANN, title=5), use("send", to=ANN, title="hello"), DONE]
    assert await bench.run(script, send) == "completed"
    assert ([state for _, state, _ in bench.ledger], office.effects) == (
        ["failed", "cancelled", "confirmed"],
        ["hello"],
    )


@simulated
async def test_a_fork_knows_which_items_happened_and_does_not_send_them_again(bench):
    office = post_office(bench, "half")
    await bench.run([use("send_many", mails=MAILS), DONE], bulk_sender(office))
    await bench.command("resolve", op="op-1", verdict="partly", note="looked")
    await bench.rest()
    await ControlClient(bench.user.context).ask_control(Fork("t", 1, "fork"), type(None))

    inherited = (await bench.until(lambda task: task.ledger.operations, "fork")).ledger
    (op,) = inherited.by_fingerprint[inherited.operations["op-1"].fingerprint]
    assert (op.has_acted, op.done, op.size) == (True, {1, 2}, 4)


def listing(office, shown):
    """Changes what the service lists."""
    search = office.search
    office.search = lambda to: shown(search(to))


@pytest.mark.parametrize(("mails", "page"), [(25, 10), (7, 3)])
@simulated
async def test_a_page_of_a_batch_proves_nothing_of_its_other_items(bench, mails, page):
    office = post_office(bench, "500 after")
    listing(office, lambda entries: entries[:page])
    script = [use("send_many", mails=[{"to": ANN, "subject": f"n{n}"} for n in range(mails)]), DONE]

    assert (await bench.run(script, bulk_sender(office, settle_within=5)), len(office.effects)) == (ASKS, mails)


@pytest.mark.parametrize("older", [["hello"] * 3, ["hello", "other", "hello"]])
@simulated
async def test_a_look_alike_with_no_id_that_pushes_another_off_the_page_is_not_absent(bench, older):
    office = post_office(bench, "500 after")
    for subject in older:
        office.add(ANN, subject, age=86_400)
    listing(office, lambda entries: [{"to": each["to"], "subject": each["subject"]} for each in entries[:3]])

    assert (await bench.run([mail(), DONE], sender(office, settle_within=5)), len(office.effects)) == (ASKS, 1)


@pytest.mark.parametrize(("mails", "status"), [(MAILS, "completed"), ([MAILS[0]] * 2, ASKS)])
@simulated
async def test_an_id_that_several_entries_share_hides_none_of_them(bench, mails, status):
    office = post_office(bench, "500 after")
    listing(office, lambda entries: [each | {"id": "mailbox-1", "sent": 0} for each in entries])

    assert await bench.run([use("send_many", mails=mails), DONE], bulk_sender(office, settle_within=5)) == status
    assert len(office.requests) == 1


@pytest.mark.parametrize("altered", ["[team] {}", "{:.9}…"])
@simulated
async def test_a_text_that_the_service_lengthens_or_cuts_is_not_absent(bench, altered):
    office = post_office(bench, "500 after")
    listing(office, lambda entries: [each | {"subject": altered.format(each["subject"])} for each in entries])

    assert await bench.run([mail("the weekly report"), DONE], sender(office, settle_within=5)) == ASKS
    assert len(office.requests) == 1


@simulated
async def test_a_lookup_that_did_not_find_a_mail_that_went_proves_no_absence(bench):
    office = post_office(bench, None, "500 after")
    listing(office, lambda entries: [each | {"subject": each["subject"][::-1]} for each in entries])
    script = [mail("one"), use("sleep", seconds=10), mail("two"), DONE]

    assert await bench.run(script, sender(office, settle_within=5)) == ASKS
    assert office.effects == ["one", "two"] and "did not find op-1 either" in bench.inbox[0].text


@pytest.mark.parametrize("fault", ["500 before", "500 after"])
@simulated
async def test_the_receipt_of_a_more_exact_call_is_not_a_looser_ones(bench, fault):
    office = post_office(bench, None, fault, lag=20)

    @tool(settle_within=30, **READING)
    async def send(fields: dict):
        return office.send(**{"subject": "none"} | fields)

    send.lookup(match="{arguments.fields}")(lambda call: office.search(ANN))
    script = [use("send", fields={"to": ANN, "subject": "gift"}), use("send", fields={"to": ANN}), DONE]

    assert (await bench.run(script, send), await bench.last_checks()) == ("completed", "completed")
    assert office.effects == ["gift", "none"] and '"m2"' in bench.results()[1]
