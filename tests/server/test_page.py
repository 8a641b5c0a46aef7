import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from retro import Engine, SamplingParams
from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus
from retro.retrieval.build.prepare import prepare
from tests.helpers import AIDS
from tests.inference.engines import model_for
from tests.server.servers import serving, wait_for

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")

SCRIPT = "<script>window.ran=1</script>"
NAME = "<img src=x onerror=window.ran=2>.txt"
PROMPT = f"zebra {SCRIPT} zebra"


@pytest.fixture(scope="module")
def engine(corpus, llama_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (shutil.copytree(corpus, folder / "corpus") / NAME).write_text(f"zebra {SCRIPT} yak " * 3)
    settings = DatabaseConfig(chunk_size=32)
    db = prepare(Corpus((folder / "corpus",)), folder / "db", settings, llama_database.tokenizer)
    return Engine(model_for(db, **AIDS, eos_separates_documents=False), db)


@pytest.fixture(scope="module")
def url(engine):
    with serving(engine.model, engine.db, api_key="key") as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, url):
    page, fetched, errors = browser.new_page(bypass_csp=True), [], []  # it must be safe without
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("key")
    page.get_by_label("Prompt").fill(PROMPT)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("New tokens").fill("40")
    expect(page.locator("#model")).to_have_text("my/model")
    yield page
    assert (errors, [x for x in fetched if not x.startswith(url)]) == ([], [])
    assert page.evaluate("window.ran") is None
    page.close()


def finished_text(page, section):
    expect(page.locator(f"{section} .text")).to_contain_text("zebra")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    return page.locator(f"{section} .text").text_content()


def test_text_streams_with_its_passages_and_can_be_compared(page, engine):
    params = SamplingParams(max_new_tokens=40, temperature=0)
    on, off = engine.generate([PROMPT] * 2, params, align=True, contexts=[None, []])
    page.get_by_role("button", name="Generate").click()
    assert finished_text(page, "#on") == PROMPT + on.text

    expect(page.locator("#on h2")).to_have_text("With retrieval")
    page.locator("#on .chunk").nth(1).click()
    assert page.locator("#passages h3").all_text_contents() == [x.document for x in on.sources[1]]
    assert page.locator("#passages .text").all_text_contents() == [x.text for x in on.sources[1]]
    assert (on.sources[1][0].document, SCRIPT in on.sources[1][0].text) == (NAME, True)
    marked = set(page.locator("mark").all_text_contents())
    assert {"zebra", "script"} <= marked
    assert "yak" not in marked

    page.get_by_label("Retrieval").uncheck()
    assert finished_text(page, "#off") == PROMPT + off.text != finished_text(page, "#on")


def test_a_chat_shows_text_before_it_ends_and_can_be_stopped(page, url, monkeypatch):
    monkeypatch.setattr("retro.inference.runner.sample", lambda *_: 70)
    page.get_by_label("Chat").check()
    page.get_by_label("New tokens").fill("60000")
    page.get_by_label("Prompt").press("Control+Enter")
    expect(page.locator("#on .text")).to_contain_text("assistant eeeee")
    wait_for(url, running=1)
    page.get_by_role("button", name="Stop").click()
    wait_for(url, running=0)

    page.get_by_label("New tokens").fill("70000")
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("alert")).to_contain_text("does not fit the cache")


@pytest.mark.parametrize("has_database", [False, True])
def test_it_says_so_if_nothing_is_retrieved(browser, engine, has_database):
    model = model_for(engine.db, cross_attention_layers=()) if has_database else engine.model
    model.tokenizer = engine.tokenizer
    with serving(model, engine.db if has_database else None) as url, browser.new_page() as page:
        page.goto(url)
        expect(page.get_by_text("Nothing is retrieved here")).to_be_visible()
        expect(page.get_by_label("Retrieval")).to_be_hidden()
        page.get_by_label("Prompt").fill(PROMPT)
        page.get_by_label("New tokens").fill("9")
        page.get_by_role("button", name="Generate").click()
        assert finished_text(page, "#on").startswith(PROMPT)
        expect(page.locator("#on h2")).to_have_text("Nothing was retrieved")
        expect(page.locator("#sources")).to_be_hidden()
