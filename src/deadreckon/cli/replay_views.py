"""A replay as text for people."""

from deadreckon.cli import views
from deadreckon.services.agent.apis.request_text import sections
from deadreckon.services.agent.replay import Replay, Sent


def as_text(replayed: Replay) -> str:
    when = f"{replayed.time.astimezone():%Y-%m-%d %H:%M:%S}"
    blocks = [f"As of event {replayed.at} of {replayed.last}, {replayed.event}, at {when}"]
    blocks.append(views.details(replayed.task))
    if (files := replayed.files) is not None:
        restore = f"deadreckon restore {replayed.task.id} --at {files.at} --to DIR"
        blocks.append(f"The files as of then: {'their snapshot has expired' if files.expired else restore}")
    if replayed.sent is None or replayed.request is None:
        return "\n\n".join([*blocks, "The model had been sent nothing yet."])
    return "\n\n".join([*blocks, _heading(replayed.sent), *sections(replayed.request)])


def _heading(sent: Sent) -> str:
    what = f"turn {sent.turn}" if sent.purpose == "turn" else "a summary"
    heading = f"The request for {what} to {sent.model}, built at event {sent.seen}"
    if sent.answered_at is None:
        return f"{heading}.\nUnanswered: it was due, and no reply to it is recorded. It may never have been sent."
    check = {
        True: f"Exact: it has the digest of what was sent, {sent.digest}.",
        False: "NOT EXACT: it differs from what was sent.",
        None: "Unchecked: no provider answered it, or no digest was recorded.",
    }[sent.exact]
    check += f" Replies to commands are left out below: {sent.withheld}." if sent.withheld else ""
    return f"{heading}; its outcome is event {sent.answered_at}.\n{check}"
