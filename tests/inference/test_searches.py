"""A slow search delays only the request that it is for, in an engine and in the server."""

import dataclasses
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from retro import Database, Engine
from retro.retrieval.index.retriever import REMEMBERED_FILTERS
from tests.helpers import lively_model
from tests.inference.engines import GREEDY, is_all_free, model_for
from tests.ranks import on_ranks
from tests.server.servers import client_of, serving


class Held:
    """Holds up the searches of a method of `Database` that have the filter "1"."""

    def __init__(self, monkeypatch, method):
        self.began, self.may_end = threading.Event(), threading.Event()
        search = getattr(Database, method)

        def held(*arguments, **options):
            if options.get("document_prefixes", arguments[-1]) == ("1",):
                self.began.set()
                assert self.may_end.wait(100), "the others have waited for this search"
            return search(*arguments, **options)

        monkeypatch.setattr(Database, method, held)


@pytest.mark.parametrize("prompt_length", [5, 9], ids=["while decoding", "of the prompt"])
def test_other_requests_pass_one_whose_search_is_slow(
    model, database, text, monkeypatch, prompt_length
):
    engine, prompt = Engine(model, database, max_batch_size=2), text[:prompt_length]
    expected = [engine.generate([prompt], GREEDY, document_prefixes=x)[0] for x in ("1", None)]
    held, core = Held(monkeypatch, "search_chunks"), engine._core
    slow = core.make_request(core.input_processor.process(prompt, None, None, "1"), GREEDY)
    core.add_requests(slow)
    while not slow.is_searching:
        core.step()
    assert engine.generate([prompt], GREEDY) == expected[1:]
    assert not slow.has_new_output
    held.may_end.set()
    while not slow.is_finished:
        core.step()
    assert slow.take_output() == expected[0]
    assert is_all_free(engine)


def test_a_request_may_be_aborted_during_its_search(model, database, text, monkeypatch):
    held, engine = Held(monkeypatch, "search_chunks"), Engine(model, database)
    stream = engine.stream(text[:6], GREEDY, document_prefixes="1")
    next(stream)
    engine._core.step()
    assert held.began.wait(100)
    stream.close()
    assert is_all_free(engine)
    held.may_end.set()
    assert engine.generate([text[:6]], GREEDY) == Engine(model, database).generate(
        [text[:6]], GREEDY
    )


def test_a_failed_search_of_an_aborted_request_fails_no_other(model, database, text, monkeypatch):
    engine, may_fail = Engine(model, database), threading.Event()

    def fail(*_):
        may_fail.wait(100)
        raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(Database, "search_chunks", fail)
        stream = engine.stream(text[:6], GREEDY)
        next(stream)
        engine._core.step()
        stream.close()
        may_fail.set()
    assert len(engine.generate([text[:9]], GREEDY)[0].token_ids) == 20


def test_slow_prompts_hold_up_no_running_request_and_no_smaller_call(
    model, database, text, monkeypatch
):
    held, engine = Held(monkeypatch, "search_chunks"), Engine(model, database)
    core, engine._core._min_patience = engine._core, 0
    for _ in range(30):
        prompt = core.input_processor.process(text[:300], None, None, "1")
        core.add_requests(core.make_request(prompt, GREEDY))
        core.step()
    assert len(engine.generate([text[:9]], GREEDY)[0].sources) == 3
    held.may_end.set()


def generate_in_a_fork(settings, path, prompt):
    engine = Engine(lively_model(**settings), path)
    expected = engine.generate([prompt], GREEDY)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(engine.generate([prompt], GREEDY) != expected)
    return os.waitpid(child, 0)[1]


def test_an_engine_that_has_searched_may_be_forked(database, text):
    assert on_ranks(1, generate_in_a_fork, database.model_settings(), database.path, text[:20]) == [
        0
    ]


@pytest.mark.parametrize(
    ("method", "route", "body"),
    [
        ("search_chunks", "completions", {"prompt": "abc def ghij " * 5}),
        ("search", "search", {"query": "abc"}),
        ("search", "chat/completions", {"messages": [{"role": "user", "content": "abc"}]}),
    ],
)
def test_the_server_answers_others_during_a_slow_search(
    llama_database, monkeypatch, method, route, body
):
    held, model = Held(monkeypatch, method), model_for(llama_database)
    body = body | ({} if route == "search" else {"max_tokens": 3})
    with (
        serving(model, llama_database) as url,
        client_of(url) as http,
        ThreadPoolExecutor() as pool,
    ):
        slow = pool.submit(http.post, f"/v1/{route}", json=body | {"document_prefixes": ["1"]})
        assert held.began.wait(100)
        assert http.post(f"/v1/{route}", json=body).status_code == 200
        assert not slow.done()
        held.may_end.set()
        assert slow.result().status_code == 200


def test_a_batch_of_many_filters_makes_each_suffix_index_once(database, text, monkeypatch):
    made, suffix_index = [], Database.suffix_index
    monkeypatch.setattr(Database, "suffix_index", lambda *x: made.append(x) or suffix_index(*x))
    model = model_for(database, suffix_head=True, cross_attention_layers=())
    count, params = REMEMBERED_FILTERS + 1, dataclasses.replace(GREEDY, max_new_tokens=4)
    core = Engine(model, database, count)._core
    prompts = (
        core.input_processor.process(text[:3], None, None, ["1", str(-n)]) for n in range(count)
    )
    core.add_requests(*(core.make_request(prompt, params) for prompt in prompts))
    while core.scheduler.has_unfinished_requests():
        core.step()
    assert len(made) == count
