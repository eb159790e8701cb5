"""The pages in Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from ops.servers import Program, find_or_install
from streams.store.ledger import decisions
from streams.web.access import Person

CHROMIUM = Program("chromium", debian="chromium")
MARKUP = "<img src=x onerror=\"document.title='run'\"></td>&amp;`<b>`{{7*7}}#?=/"
expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=find_or_install(CHROMIUM), args=flags)


@pytest.fixture
def page(browser):
    """A script's error, or a breach of the content security policy, fails the test."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(15_000)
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
