import dataclasses
import json
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from retro import Engine, SamplingParams
from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus
from retro.retrieval.build.prepare import prepare
from tests.answering.thinkers import thinker
from tests.browser import (
    DESKTOP,
    at_both_widths,
    chromium,
    is_in_sight,
    needs_chromium,
    overflowing,
)
from tests.helpers import AIDS
from tests.inference.engines import force_draws, force_output, model_for
from tests.server.servers import serving, wait_for

pytestmark = needs_chromium

SCRIPT = "<script>window.ran=1</script>"
NAME = "<img src=x onerror=window.ran=2>.txt"
PROMPT = f"zebra {SCRIPT} zebra"
FILLER = "😀 Grass grows on the plain, and rain falls on it in the spring.\n\n" * 60
NOTES = f"{FILLER}The 😀 okapi {SCRIPT} lives in the Ituri forest.\n\n{FILLER}"
QUESTION = "Where does the okapi live?"


@pytest.fixture(scope="module")
def engine(corpus, llama_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (shutil.copytree(corpus, folder / "corpus") / NAME).write_text(f"zebra {SCRIPT} yak " * 3)
    (folder / "corpus/notes.txt").write_text(NOTES)
    settings = DatabaseConfig(chunk_size=32)
    db = prepare(Corpus((folder / "corpus",)), folder / "db", settings, llama_database.tokenizer)
    model = model_for(db, **AIDS, eos_separates_documents=False, sequence_length=4096)
    return Engine(model, db)


@pytest.fixture(scope="module")
def url(engine):
    with serving(engine.model, engine.db, api_key="key") as url:
        yield url


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page(bypass_csp=True)  # it must be safe without


@pytest.fixture
def screen():
    return DESKTOP


@contextmanager
def visiting(page, url, screen=DESKTOP):
    """Open the page, and check afterwards that nothing failed, ran, or came from elsewhere."""
    fetched, errors = [], []
    listeners = {
        "request": lambda x: fetched.append(x.url),
        "pageerror": lambda x: errors.append(x),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.set_viewport_size(screen)
        page.goto(url)
        yield page
        assert (errors, [x for x in fetched if not x.startswith(url)]) == ([], [])
        assert page.evaluate("window.ran") is None
    finally:
        page.unroute_all()
        for event, listener in listeners.items():
            page.remove_listener(event, listener)


@pytest.fixture
def page(tab, url, screen):
    with visiting(tab, url, screen):
        give_key(tab, "key")
        expect(tab.locator("#model")).to_have_text("my/model")
        yield tab


@pytest.fixture
def cite(monkeypatch):
    """Make the server cite each passage that has the words `Ituri forest`, and then the others."""

    def citations(reading, reply):
        start = NOTES.index("Ituri forest")
        first, *others = reading.passages
        supported = dataclasses.replace(first, support=[(start, start + 12)], metadata=metadata)
        return [supported, *others[:1]]

    metadata = {}
    monkeypatch.setattr("retro.inference.answers.Reading.citations", citations)
    return metadata


@pytest.fixture
def endless(monkeypatch):
    force_draws(monkeypatch, lambda *_: 70)


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def set_options(page, **values):
    for name, value in values.items():
        page.get_by_role("spinbutton", name=name).fill(str(value))


def wait_until_idle(page):
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def ask(page, question=QUESTION, waits=True, tokens=4, **options):
    """Send a question, and return the last turn."""
    page.get_by_text("Options").click()
    set_options(page, tokens=tokens, **options)
    page.get_by_text("Options").click()
    page.get_by_role("textbox", name="Question").fill(question)
    page.keyboard.press("Enter")
    if waits:
        wait_until_idle(page)
    return page.locator(".turn").last


def complete(page, prompt=PROMPT, waits=True, tokens=4):
    if page.locator("#complete").is_hidden():
        press(page, "Completions")
    set_options(page, tokens=tokens, temperature=0)
    page.get_by_label("Prompt").fill(prompt)
    page.keyboard.press("Control+Enter")
    if waits:
        wait_until_idle(page)


def joined(locator):
    return "".join(locator.all_text_contents())


def test_a_missing_key_is_told_from_a_wrong_one(tab, url):
    tab.goto(url)
    alert = tab.get_by_role("alert")
    for wrong in ("other", "ключ"):
        tab.reload()
        expect(alert).to_have_text("This server needs an API key.")
        give_key(tab, wrong)
        expect(alert).to_contain_text("That API key is wrong")
    give_key(tab, "key")
    expect(tab.get_by_role("textbox", name="Question")).to_be_focused()
    expect(tab.locator("#notice")).to_be_hidden()


def test_the_page_works_under_its_own_policy(tab, url):
    with tab.context.browser.new_page() as page:
        logged = []
        page.on("console", lambda message: logged.append(message.text))
        page.goto(url)
        give_key(page, "key")
        expect(ask(page).locator(".passage")).to_have_count(1)
        assert not [text for text in logged if "Content Security Policy" in text]


def test_follow_ups_carry_the_conversation_until_it_starts_afresh(page, endless):
    sent = []
    page.route("**/chat/*", lambda x: (sent.append(x.request.post_data_json), x.continue_()))
    expect(ask(page).locator(".answer")).to_have_text("eeee")
    assert is_in_sight(ask(page, "And the zebra?").locator(".answer"))
    expect(page.locator(".turn h2")).to_have_text([QUESTION, "And the zebra?"])
    press(page, "Start afresh")
    ask(page, SCRIPT)
    expect(page.locator(".turn h2")).to_have_text([SCRIPT])
    said = [[message["content"] for message in body["messages"]] for body in sent]
    assert said == [[QUESTION], [QUESTION, "eeee", "And the zebra?"], [SCRIPT]]
    assert {body["temperature"] for body in sent} == {0}


def test_thinking_is_folded_away_and_explains_a_missing_answer(tab, tmp_path, monkeypatch):
    model, sent = thinker(tmp_path), []
    reply = model.tokenizer.encode_prompt(f"<think>{SCRIPT}</think>abc</s>")
    with serving(model) as url, visiting(tab, url):
        tab.route("**/chat/*", lambda x: (sent.append(x.request.post_data_json), x.continue_()))
        tab.get_by_text("Options").click()
        tab.get_by_label("Think first").check()
        tab.get_by_text("Options").click()
        force_output(monkeypatch, reply)
        turn = ask(tab, tokens=99)
        expect(turn.locator(".answer")).to_have_text("abc")
        expect(turn.locator(".thinking p")).to_be_hidden()
        expect(turn.locator(".thinking p")).to_have_text(SCRIPT)
        force_output(monkeypatch, reply)
        expect(ask(tab).locator(".warning")).to_contain_text("while the model was thinking")
    assert sent[1]["chat_template_kwargs"] == {"enable_thinking": True}
    assert sent[1]["messages"][1] == {"role": "assistant", "content": "abc"}


def test_an_answer_without_support_says_so(page, endless):
    turn = ask(page)
    expect(turn.get_by_role("status").first).to_have_text(
        "Cut off at the limit of new tokens. Unsupported: no passage supports this answer."
    )
    expect(turn.locator("h3")).to_have_text(["Read, not supporting"])
    turn.locator("summary").click()
    expect(turn.locator(".quoted")).to_contain_text("Ituri")
    expect(turn.locator(".number, mark")).to_have_count(0)

    press(page, "Start afresh")
    turn = ask(page, "Quux?")
    expect(turn.get_by_role("status")).to_contain_text("nothing was found in the documents")
    expect(turn.locator(".passage")).to_have_count(0)


@at_both_widths
def test_citations_are_numbered_and_marked_in_their_documents(page, cite):
    cite.update(title=SCRIPT, url="https://example.org/" + "long" * 30)
    turn = ask(page, "Where on the plain does the okapi live?", passages=3)
    first, second = turn.locator(".citation").all()
    expect(turn.locator("h3")).to_have_text(["Citations", "Also read"])
    expect(turn.locator("summary .number")).to_have_text(["1", "2"])
    expect(turn).not_to_contain_text("Unsupported")
    expect(first.locator("summary")).to_contain_text(f"{SCRIPT} notes.txt, line ")
    expect(first.get_by_role("link")).to_have_attribute("href", cite["url"])
    expect(first.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")

    text = first.locator(".document")
    expect(text).to_contain_text("…")
    assert first.locator("mark").all_text_contents() == ["Ituri forest"]
    assert is_in_sight(first.locator("mark"))
    shown = text.text_content().strip("…")
    assert shown in NOTES
    assert len(shown) == len(first.locator(".quoted").text_content()) + 500
    assert overflowing(page) == []

    press(page, "Citation 2")
    assert is_in_sight(second.get_by_role("button", name="Show more"))
    more = first.get_by_role("button", name="Show more")
    more.click()
    expect(text).to_have_class("document wide")
    more.click()
    expect(more).to_be_hidden()
    assert text.text_content() == NOTES


@pytest.mark.parametrize(
    ("response", "said", "address"),
    [
        ({"status": 404}, "has been removed", "javascript:window.ran=3"),
        ({"json": {"text": "new", "start": 0, "end": 3, "length": 3}}, "has changed", ["http://"]),
    ],
)
def test_a_citation_outlives_its_document(page, cite, response, said, address):
    cite.update(title={"not": "text"}, url=address)
    page.route("**/v1/document", lambda route: route.fulfill(**response))
    citation = ask(page).locator(".citation")
    expect(citation.get_by_role("status")).to_contain_text(said)
    expect(citation.locator("mark")).to_have_text("Ituri forest")
    expect(citation.locator("a, b, button:visible")).to_have_count(0)


def test_text_shows_before_it_ends_and_a_stopped_run_says_so(page, url, endless):
    turn = ask(page, waits=False, tokens=50_000)
    expect(turn.locator(".answer")).to_contain_text("eeeee")
    wait_for(url, running=1)
    press(page, "Stop")
    expect(turn.get_by_role("status").first).to_contain_text("Stopped before the end")
    expect(turn).not_to_contain_text("Unsupported")
    wait_for(url, running=0)

    complete(page, waits=False, tokens=20_000)
    expect(page.locator("#off .text")).to_contain_text("eeeee")
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text(["Stopped before the end."] * 2)
    expect(page.locator("#error")).to_be_empty()
    wait_for(url, running=0)


def test_errors_are_put_plainly_and_keep_the_last_result(page, endless):
    alert = page.get_by_role("alert")
    ask(page)
    page.route("**/chat/*", lambda route: route.abort(), times=1)
    ask(page, "And the zebra?")
    expect(alert).to_contain_text("The server cannot be reached")
    expect(page.locator(".answer")).to_have_text(["eeee"])
    expect(page.locator("#question")).to_have_value("And the zebra?")

    event = {"choices": [{"delta": {"content": "Half"}}], "passages": [], "citations": []}
    page.route("**/chat/*", lambda x: x.fulfill(body=f"data: {json.dumps(event)}\n\n"), times=1)
    press(page, "Ask")
    expect(alert).to_contain_text("The connection to the server was lost")
    expect(page.locator(".turn").last).to_contain_text("HalfInterrupted before the end")
    assert is_in_sight(alert)

    complete(page)
    complete(page, "other", tokens=70_000)
    expect(alert).to_contain_text("does not fit the cache")
    failures = {
        "The server cannot be reached": lambda route: route.abort(),
        "The server failed with status 502": lambda route: route.fulfill(status=502, body="<p>"),
        "The connection to the server was lost": lambda route: route.fulfill(body=""),
    }
    for said, failure in failures.items():
        page.route("**/v1/completions", failure)
        press(page, "Generate")
        expect(alert).to_contain_text(said)
        expect(page.locator("#outputs .text")).to_have_text([f"{PROMPT}eeee"] * 2)


def test_completions_are_compared_and_told_from_their_prompt(page, engine):
    params = SamplingParams(max_new_tokens=40, temperature=0)
    on, off = engine.generate([PROMPT] * 2, params, align=True, contexts=[None, []])
    complete(page, tokens=40)
    assert on.text != off.text
    for side, completion in (("#on", on), ("#off", off)):
        given, written = (page.locator(f"{side} .text .{name}") for name in ("given", "written"))
        assert (joined(given), joined(written)) == (PROMPT, completion.text)
        colours = {x.first.evaluate("x => getComputedStyle(x).color") for x in (given, written)}
        assert len(colours) == 2
    left, right = (page.locator(side).bounding_box() for side in ("#on", "#off"))
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]

    page.locator("#on .chunk").nth(1).click()
    assert page.locator("#passages h3").all_text_contents() == [x.document for x in on.sources[1]]
    assert page.locator("#passages .text").all_text_contents() == [x.text for x in on.sources[1]]
    assert (on.sources[1][0].document, SCRIPT in on.sources[1][0].text) == (NAME, True)
    marked = set(page.locator("mark").all_text_contents())
    assert {"zebra", "script"} <= marked
    assert "yak" not in marked


@at_both_widths
def test_a_chunks_passages_open_in_sight(page):
    complete(page, "zebra yak\n" * 50)
    for chunk in (page.locator(".chunk").first, page.locator(".chunk").last):
        chunk.press("Enter")
        assert is_in_sight(page.locator("#passages h3").first)
        assert is_in_sight(chunk)
        assert overflowing(page) == []
        page.keyboard.press("Escape")
        expect(page.locator("#sources")).to_be_hidden()
        expect(chunk).to_be_focused()


def test_a_server_without_documents_claims_no_search(tab, engine, endless):
    engine.model.tokenizer = engine.tokenizer
    with serving(engine.model) as url, visiting(tab, url) as page:
        expect(page.get_by_text("This server has no documents")).to_be_visible()
        expect(ask(page).get_by_role("status")).to_have_text("Cut off at the limit of new tokens.")
        press(page, "Completions")
        expect(page.get_by_text("Nothing is retrieved here")).to_be_visible()


def test_a_model_that_neither_chats_nor_retrieves_opens_on_one_completion(tab, database):
    model = model_for(database, cross_attention_layers=())
    with serving(model, database) as url, visiting(tab, url) as page:
        expect(page.get_by_label("Prompt")).to_be_focused()
        expect(page.get_by_role("navigation")).to_be_hidden()
        expect(page.get_by_text("Nothing is retrieved here")).to_be_visible()
        complete(page)
        expect(page.locator("#outputs h2")).to_have_text(["Completion"])
        assert joined(page.locator(".text .given")) == PROMPT
