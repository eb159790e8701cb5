"""The pages in Chromium."""

import ssl
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx2
import pytest
import trustme
from harness import eventually
from playwright.sync_api import expect, sync_playwright
from sources.rig import Reply, Server

from ops.servers import Program, find_or_install
from ops.servers.proxy import Proxy
from streams.queries import net_changes
from streams.store.ledger import decisions, epochs
from streams.store.tables import dead_letters
from streams.web.access import Person

CHROMIUM = Program("chromium", debian="chromium")
SERVERS = ("STREAMS_DATABASE_URL", "STREAMS_REDIS_URL", "STREAMS_KAFKA")
MARKUP = "<img src=x onerror=\"document.title='run'\"></td>&amp;`<b>`{{7*7}}#?=/"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=find_or_install(CHROMIUM), args=flags)


@pytest.fixture
def page(browser):
    """A script's error, or a breach of the content security policy, fails the test."""
    errors = []
    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security" in line.text and errors.append(line.text))
        yield page
    assert not errors


def rows(count, rate=1):
    return [{"id": n, "rate": rate} for n in range(count)]


def link(page, name):
    return page.get_by_role("link", name=name).first


def test_an_approval_from_signing_in_to_the_deletes(embedded, console, page):
    embedded.poll(rows(40))
    embedded.poll(rows(21))
    page.goto(console(embedded, {"o" * 16: Person("on-call", True)}).address)
    page.get_by_label("Your token").fill("o" * 16)
    page.keyboard.press("Enter")
    expect(page.get_by_text("19 known keys were missing")).to_be_visible()
    link(page, "Review").click()
    link(page, "Inspect all 19 rows").click()
    expect(page.locator(".listing li")).to_have_count(19)
    page.get_by_label("Why are these rows really gone?").fill("the wing has closed")

    embedded.poll(rows(20))
    expect(page.get_by_text("has changed since this page was loaded")).to_be_visible()
    expect(page.locator(".listing li")).to_have_count(19)
    page.get_by_role("button", name="Look again").click()
    expect(page.locator(".listing li")).to_have_count(20)
    page.get_by_role("button", name="Approve 20 deletes").click()
    expect(page.locator(".approval")).to_contain_text("Approved")
    assert embedded.poll()["deleted"] == 20
    expect(page.get_by_text("Nothing waits for an approval here now")).to_be_visible()
    link(page, "All that waits for review").click()
    expect(page.get_by_text("Nothing waits for review")).to_be_visible()
    with embedded.database() as database:
        said = decisions.latest(database, embedded.name, "deletes.approved").statement
    assert (said.by, said.reason) == ("on-call", "the wing has closed")

    page.get_by_text("Pause…").click()
    page.get_by_label("Why pause?").fill("a slip")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Why pause?")).to_be_hidden()
    page.keyboard.press("Enter")
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_label("Why pause?")).to_be_hidden()
    page.get_by_text("Pause…").click()
    page.get_by_role("button", name="Pause polling").click()
    page.get_by_role("button", name="Resume").click()
    page.get_by_role("button", name="Poll now").click()
    expect(page.get_by_text("A poll is requested")).to_be_visible()


def test_changes_arrive_live_under_the_filters_in_the_address(embedded, console, page):
    embedded.poll(rows(2))
    client = console(embedded)
    page.goto(client.printed)
    page.goto(f"{client.address}{client.pages}/changes")
    page.get_by_label("Kind").select_option("changed")
    page.get_by_label("id key").fill("1")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No change to show")).to_be_visible()
    assert "op=changed" in page.url
    page.evaluate("window.notReloaded = true")
    embedded.poll(rows(3, rate=2))
    expect(page.locator(".changes dd")).to_have_text(["1 → 2"])
    assert page.evaluate("window.notReloaded")
    with page.expect_download() as download:
        link(page, "Download CSV").click()
    [_, line] = download.value.path().read_text().splitlines()
    assert line.startswith("changed,1,rate,1,2,")

    page.route("**/changes?*", lambda route: route.abort())
    expect(page.get_by_text("The console does not answer")).to_be_visible()


def test_an_update_leaves_the_focus_on_the_second_of_two_links_that_are_alike(
    embedded, console, page
):
    embedded.poll(rows(40))
    embedded.poll([*rows(20), {"no key": 1}])
    page.goto(console(embedded).printed)
    second = page.get_by_role("link", name="Review").nth(1)
    second.focus()
    embedded.poll([*rows(19), {"no key": 1}])
    expect(page.get_by_text("21 known keys were missing")).to_be_visible()
    expect(second).to_be_focused()


def test_enter_resends_no_dead_letter_and_a_refused_drop_keeps_the_choice(embedded, console, page):
    embedded.configure('[[sink]]\nname = "out"\ntype = "sql"\nurl = "sqlite:///m.db"\ntable = "t"')
    embedded.poll(rows(2))
    with embedded.database() as database:
        partition = epochs.required(database, embedded.name).partition_id(0)
        for seq in (1, 2):
            dead_letters.add(database, "out", partition, seq, "refused")
    client = console(embedded)
    page.goto(client.printed)
    page.goto(client.address + client.pages + "/review")
    page.get_by_label("Choose this one").last.check()
    page.get_by_role("button", name="Drop the chosen").click()
    expect(page.locator("#done", has_text="and give a reason")).to_be_focused()
    page.get_by_label("Why?").fill("entered by hand")
    page.get_by_label("Why?").press("Enter")
    page.get_by_role("button", name="Drop the chosen").click()
    expect(page.get_by_text("Dropped 1 dead letter")).to_be_visible()
    expect(page.get_by_text("To be resent")).to_have_count(0)


def test_a_search_goes_on_until_it_has_an_answer(embedded, console, page, monkeypatch):
    monkeypatch.setattr("streams.queries.changes.BLOCKS_A_PAGE", 0)
    embedded.poll(rows(1))
    embedded.poll(rows(1, rate=2))
    embedded.poll(rows(20, rate=2))
    monkeypatch.setattr("streams.store.ledger.blocks.BLOCK_ENTRIES", 4)
    client = console(embedded)
    page.goto(client.printed)
    page.goto(f"{client.address}{client.pages}/changes?op=changed")
    expect(page.locator(".changes dd")).to_have_text(["1 → 2"])
    page.goto(f"{client.address}{client.pages}/changes?op=deleted")
    expect(page.get_by_text("No older change passes the filters")).to_be_visible()


def test_markup_stays_text_and_every_page_fits_a_phone(embedded, console, page):
    long = "x" * 300
    embedded.poll([{"id": MARKUP, MARKUP: long}, *({"id": f"{MARKUP}{n}"} for n in range(20))])
    embedded.poll([{"id": MARKUP, MARKUP: MARKUP}, {"no key": MARKUP + long}])
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")

    def check(selector, text):
        expect(page.locator(selector).first).to_contain_text(text)
        assert page.locator("main img, main b:empty").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 340

    page.goto(console(embedded).printed)
    check("article", "Needs attention")
    link(page, embedded.name).click()
    check(".ranking", MARKUP[:50])
    for tab, selector in (("Compare dates", ".changes"), ("Columns", "table")):
        link(page, tab).click()
        check(selector, MARKUP[:50])
    link(page, "Changes").click()
    check("ins", MARKUP)
    page.locator(".changes .key").first.click()
    check(".record", MARKUP)
    expect(page.get_by_label("id key")).to_have_value(MARKUP)
    page.locator(".timeline a").last.click()
    check(".record", long)
    link(page, "Review").click()
    page.locator(".cause summary").click()
    check(".raw", "<img src=x")
    check(".listing", MARKUP)


def test_dates_are_compared_by_keyboard_alone_while_the_count_goes_on(
    project, console, page, monkeypatch
):
    def tab_to(target):
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("it => it === document.activeElement"):
                return
        pytest.fail(f"the keyboard does not reach {target}")

    def once_allowed(*given):
        assert allowed.wait(60)
        return key_spans(*given)

    project.poll(rows(3), at="2026-03-01T00:00:00.000000Z")
    project.poll([*rows(2, rate=2), *rows(4)[2:]], at="2026-03-02T17:00:00.000000Z")
    client, allowed, key_spans = console(project), threading.Event(), net_changes.key_spans
    page.goto(client.printed)
    for name in (project.name, "Compare dates"):
        tab_to(link(page, name))
        with page.expect_navigation():
            page.keyboard.press("Enter")
    monkeypatch.setattr(net_changes, "key_spans", once_allowed)
    monkeypatch.setattr("streams.web.answers.NET_WAIT_SECONDS", 0)
    for name, text in (("From", "2026-03-01"), ("Until", "2026-03-02")):
        tab_to(page.get_by_label(name, exact=True))
        page.keyboard.type(text)
    for target in (page.locator(".more summary"), page.get_by_label("rate")):
        tab_to(target)
        page.keyboard.press("Space")
    page.keyboard.press("Enter")
    expect(page.get_by_role("progressbar")).to_be_visible()
    allowed.set()
    expect(page.get_by_text("3 rows differ", exact=True)).to_be_visible()
    expect(page.locator(".changes dd")).to_have_text(["1 → 2"] * 2)
    expect(page.locator("#live")).to_have_text("Shown as it was loaded")
    assert "field=rate" in page.url


@contextmanager
def behind_a_proxy(project, setting):
    """The console's way to one server. The project's own polls go straight there."""
    direct = project.settings[setting]
    with Proxy(urlsplit(direct if "://" in direct else f"//{direct}").port) as proxy:
        project.settings[setting] = proxy.url(direct)
        proxy.project = SimpleNamespace(file=project.file, name=project.name, mode=project.mode)
        project.settings[setting] = direct
        yield proxy


@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        ("STREAMS_DATABASE_URL", "cut"),
        ("STREAMS_REDIS_URL", "cut"),
        pytest.param("STREAMS_KAFKA", "cut", marks=pytest.mark.long),
        *(pytest.param(name, "silence", marks=pytest.mark.long) for name in SERVERS),
    ],
)
def test_each_page_names_a_failed_server_or_does_without_it(
    kafka, console, page, monkeypatch, setting, fault
):
    """The broker tells its clients its own address, so each fault is there from the start."""
    kafka.poll(rows(2))
    with behind_a_proxy(kafka, setting) as proxy:
        getattr(proxy, fault)()
        client = console(proxy.project)
        monkeypatch.setattr("streams.web.pages.LOOK_SECONDS", 0.15)
        page.goto(client.printed)
        expect(page.locator("article")).to_contain_text(setting)
        for path in ("/net", "/changes", "/row?part=1", "/columns", "/review", ""):
            answer = page.goto(client.address + client.pages + path)
            assert answer.status == (503 if setting == "STREAMS_DATABASE_URL" else 200)
            expect(page.locator(".heading .badge")).to_have_class("badge bad")
            if answer.status == 503:
                expect(page.locator("#body")).to_contain_text(setting)
                expect(page.locator("#live")).to_contain_text("the ledger is down")
        proxy.heal()
        expect(page.locator(".heading .badge")).to_have_text("Healthy")
        expect(page.get_by_text("Past polls")).to_be_visible()


def test_an_approval_and_an_event_stream_outlast_a_failed_ledger(kafka, console, page):
    kafka.poll(rows(40))
    kafka.poll(rows(40)[20:])
    with behind_a_proxy(kafka, "STREAMS_DATABASE_URL") as proxy:
        client = console(proxy.project)
        listener = page.context.new_page()
        listener.goto(client.printed)
        listener.evaluate(
            """address => {
                window.opened = 0, window.ids = [];
                const source = new EventSource(address);
                source.onopen = () => window.opened++;
                source.onmessage = (event) => window.ids.push(JSON.parse(event.data).id);
            }""",
            client.api + "/events",
        )
        eventually(lambda: listener.evaluate("window.opened"))
        page.goto(client.address + client.pages + "/review")
        page.get_by_label("Why are these rows really gone?").fill("the wing has closed")

        proxy.cut()
        with client.stream("GET", client.api + "/events?start=first") as begun_in_outage:
            page.get_by_role("button", name="Approve 20 deletes").click()
            expect(page.locator("#toast")).to_contain_text("You typed: the wing has closed")
            proxy.heal()
            assert any(line.startswith("data:") for line in begun_in_outage.iter_lines())
        expect(page.get_by_label("really gone?")).to_have_value("the wing has closed")
        page.get_by_role("button", name="Approve 20 deletes").click()
        expect(page.locator(".approval #done")).to_contain_text("Approved 20 deletes")
        assert kafka.poll()["deleted"] == 20
        deleted = sorted(delta.id for delta in kafka.ledger() if delta.op == "deleted")
        eventually(lambda: sorted(listener.evaluate("window.ids")) == deleted)


def test_a_failing_source_behind_a_tls_proxy_under_a_path(kafka, console, page, server):
    def forward(request):
        if not request.target.startswith("/data/streams/"):
            strays.append(request.target)
            return Reply(status=404)
        address = client.address + request.target.removeprefix("/data/streams")
        given = {"headers": dict(request.headers), "content": request.body, "trust_env": False}
        answer = httpx2.request(request.method, address, timeout=60, verify=False, **given)
        headers = {name.title(): value for name, value in answer.headers.items()}
        headers.pop("Transfer-Encoding", None)
        return Reply(answer.content, answer.status_code, headers)

    kafka.configure(source=f'[source]\ntype = "http"\nurl = "{server.url}/rows"\nretries = 0')
    server.on("/rows", rows(2), Reply(status=503))
    assert [kafka.poll()["outcome"] for _ in "12"] == ["finished", "failed"]
    client, strays = console(kafka, {"o" * 16: Person("on-call", True)}), []
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with closing(Server(tls)) as front:
        front.script = SimpleNamespace(get=lambda *_: [forward])
        page.goto(f"{front.url}/data/streams{client.pages}")
        page.get_by_label("Your token").fill("o" * 16)
        page.keyboard.press("Enter")
        expect(page.locator(".way li").first).to_contain_text("Failing")
        [cookie] = page.context.cookies()
        assert (cookie["path"], cookie["secure"]) == ("/data/streams", True)
        page.get_by_text("Pause…").click()
        page.get_by_role("button", name="Pause polling").click()
        expect(page.locator(".heading .badge")).to_have_text("Paused, and failing")
        expect(page.locator(".columns .flag.bad")).to_have_count(3)
        link(page, "Compare dates").click()
        with page.expect_download() as download:
            link(page, "Download CSV").click()
        assert download.value.path().read_text().count("new,") == 4
        page.locator(".changes .key").first.click()
        expect(page.get_by_text("Every entry verifies")).to_be_visible()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Your token")).to_be_visible()
        assert (page.context.cookies(), strays) == ([], [])
