"""Debian's Chromium, driven by Playwright, and kept off the network."""

from contextlib import contextmanager, nullcontext

from playwright.sync_api import expect, sync_playwright

from support.console import start_console
from support.programs import ROLE, program, tls_proxy
from support.rig import PATIENCE

_PROXY = "console.test"
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    f"--host-resolver-rules=MAP {_PROXY} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    path = program("chromium", "chromium", "Debian")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser


class Desk:
    """Opens consoles on a rig, with any of: a role token, a TLS proxy in front, and the store on S3."""

    def __init__(self, rig, parts, s3):
        self._rig, self._parts = rig, parts
        if s3 is not None:
            rig.env |= s3.environment | {"DEADRECKON_STORE": s3.new_store(), "DEADRECKON_STORE_ROLE": ROLE}

    def token(self, actor, *roles):
        return self._rig.cli("token", "create", actor, *(f"--role={role}" for role in roles)).out.strip()

    def _start(self, token, is_remote):
        rig, flags = self._rig, ["--allow-host", _PROXY] * ("tls" in self._parts)
        if token is None and "tokens" in self._parts:
            token = self.token("tester", "submit", "approve", "audit")
        if token is None:
            return start_console(rig, *flags)[1]
        env, unset = {"DEADRECKON_TOKEN": token}, ["DEADRECKON_ACTOR"]
        if is_remote:
            address = (rig.home / "run/nats.url").read_text().strip().rpartition("@")[2]
            env |= {"DEADRECKON_HOME": str(rig.root / token.split("_")[1]), "DEADRECKON_NATS_URL": address}
            unset += [name for name in rig.env if name.startswith(("DEADRECKON_STORE", "AWS_ACCESS", "AWS_SECRET"))]
        return start_console(rig, *flags, env=env, prefix=["env", *(f"-u{name}" for name in unset)])[1]

    @contextmanager
    def browsing(self, view, width=1280, token=None, is_remote=False):
        """A page of a new console, on which no script may fail. A remote one has its token and nothing else."""
        origin, _, fragment = self._start(token, is_remote).partition("/#")
        proxy = tls_proxy(_PROXY, origin) if "tls" in self._parts else nullcontext(origin)
        with proxy as origin, chromium() as browser:
            page, errors = browser.new_page(viewport={"width": width, "height": 800}, ignore_https_errors=True), []
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(f"{origin}/#{fragment}")
            expect(page.get_by_role("heading", name="Tasks", exact=True)).to_be_visible()
            go(page, view)
            yield page
            assert errors == []


def go(page, view):
    page.goto(f"{page.url.partition('#')[0]}#/{view}")


def carry_out(page, label, fields=(), within=None):
    """Gives what the dialog then says."""
    (within or page.get_by_role("group", name="Controls")).get_by_role("button", name=label, exact=True).click()
    dialog = page.get_by_role("dialog")
    for name, value in dict(fields).items():
        dialog.get_by_label(name).fill(value)
    dialog.get_by_role("button", name=label, exact=True).click()
    expect(dialog.get_by_role("status").or_(dialog.get_by_role("alert"))).to_be_visible()
    said = dialog.inner_text()
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    return said
