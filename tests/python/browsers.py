"""Headless Chromium at the console, and a home with one user of each kind."""

import contextlib
import itertools
import re

from clients import PASSWORD, http, ok
from conftest import need_program
from playwright.sync_api import expect, sync_playwright

GUARD = {"Cloakroom-Console": "none"}
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Added to `clients.stock`. Ada administers, Cleo creates tables with the element `ssn`, and Aud reads the audit log.
STAFF = f"""
    CREATE USER ada PASSWORD '{PASSWORD}'; GRANT ADMIN TO ada;
    CREATE USER cleo; GRANT CREATE TO cleo; GRANT TOKENIZE ON ELEMENT ssn TO cleo;
    CREATE USER aud; GRANT SELECT ON audit_log TO aud;
"""
# Chromium logs every refusal, and each stream that the gateway breaks off.
EXPECTED_LOGS = re.compile(r"Failed to load resource: .*(status of 4\d\d|ERR_INCOMPLETE_CHUNKED_ENCODING)")
# Only a test that fails waits this long, so it can allow for a busy machine.
PATIENCE_MILLISECONDS = 60_000

numbers = itertools.count()
expect.set_options(timeout=PATIENCE_MILLISECONDS)


@contextlib.contextmanager
def chromium():
    """Playwright runs an event loop in this thread meanwhile, so it must not outlive a module of tests."""
    path = need_program("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser


def new_key(gateway, user):
    return gateway.cr.rows(f"CREATE API KEY console{next(numbers)} FOR {user}")[0][2]


@contextlib.contextmanager
def logged_in(gateway, user):
    """A plain HTTP client that calls as the console does."""
    with http(gateway, GUARD) as client:
        session = ok(client.post("/console/login", json={"api_key": new_key(gateway, user)}))
        client.headers["Cloakroom-Console"] = session["guard"]
        yield client


class Tab:
    """A browser of its own. Closing it fails on a script's error, a policy violation or a request to another host."""

    def __init__(self, browser, url):
        self.url, self.faults = url, []
        self.context = browser.new_context(viewport={"width": 1360, "height": 860})
        self.page = self.context.new_page()
        self.page.set_default_timeout(PATIENCE_MILLISECONDS)
        self.page.on("pageerror", self.faults.append)
        self.page.on("console", self._note_log)
        self.page.on("response", self._note_response)
        self.page.on("request", lambda request: url in request.url or self.faults.append(request.url))
        self.main, self.dialog = self.page.get_by_role("main"), self.page.get_by_role("dialog").last

    def _note_log(self, message):
        if message.type in ("error", "warning") and not EXPECTED_LOGS.match(message.text):
            self.faults.append(message.text)

    def _note_response(self, response):
        if response.request.method == "GET" and response.status >= 400:
            self.faults.append(f"{response.status} {response.url}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.close()
        assert not self.faults

    def enter(self, api_key, place="query"):
        self.page.goto(f"{self.url}/#/{place}")
        self.log_in(api_key)
        return self

    def log_in(self, api_key):
        self.press("Use an API key")
        self.fill({"API key": api_key})
        self.press("Log in")
        expect(self.page.get_by_role("navigation")).to_be_visible()

    def links(self):
        expect(self.page.get_by_role("navigation")).to_be_visible()
        return self.page.get_by_role("navigation").get_by_role("link").all_inner_texts()

    def go(self, title):
        self.page.get_by_role("navigation").get_by_role("link", name=title, exact=True).click()
        expect(self.page.get_by_role("heading", level=1)).to_have_text(title)
        expect(self.main.get_by_text("Loading…")).to_have_count(0)

    def front(self):
        """The dialog on top, or else the page."""
        return self.dialog if self.dialog.count() else self.page

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def fill(self, fields):
        for label, value in fields.items():
            control = self.front().get_by_label(label, exact=True)
            kind = control.evaluate("control => control.type")
            {"select-one": control.select_option, "file": control.set_input_files}.get(kind, control.fill)(value)

    def answer(self, title, label, fields=None):
        """Waits for a dialog, fills it in, submits it, and waits for it to close."""
        dialog = self.page.get_by_role("dialog", name=title)
        expect(dialog).to_be_visible()
        self.fill(fields or {})
        dialog.get_by_role("button", name=label, exact=True).click()
        expect(dialog).to_have_count(0)

    def run(self, sql):
        self.page.get_by_role("textbox", name="SQL").fill(sql)
        self.page.keyboard.press("Control+Enter")

    def sees(self, text):
        expect(self.page.get_by_text(text).filter(visible=True).first).to_be_visible()

    def is_told(self, text):
        expect(self.page.get_by_role("alert").last).to_contain_text(text)

    def table(self, name):
        return self.page.get_by_role("table", name=name, exact=True)

    def row(self, table, text):
        return self.table(table).get_by_role("row").filter(has_text=text)

    def result(self):
        """The headings, each with its mark or type, and the rows without their numbers."""
        expect(self.table("Result")).to_be_visible()
        read = "table => [...table.rows].map(row => [...row.cells].slice(1).map(cell => cell.innerText))"
        headings, *rows = self.table("Result").evaluate(read)
        return [" ".join(heading.split()) for heading in headings], rows

    def download(self):
        """The lines of the result as CSV."""
        with self.page.expect_download() as download:
            self.press("Download CSV")
        return download.value.path().read_text().splitlines()

    def size(self):
        return self.page.evaluate("document.querySelectorAll('*').length")
