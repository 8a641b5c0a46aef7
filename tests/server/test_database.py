"""A served database that is deleted and built again, and what errors say of it."""

import dataclasses
import json
import shutil
from unittest import mock

import pytest

from retro import Engine, SamplingParams
from retro.config import DatabaseConfig
from retro.retrieval.build.prepare import prepare
from retro.server import async_engine
from tests.helpers import AIDS, documents
from tests.inference.engines import model_for
from tests.server.servers import client_of, serving

PROMPT = documents()[0].text[:150]
CALLS = {
    "completions": {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0},
    "search": {"query": PROMPT},
}


def build(path, tokenizer, name, chunk_size=8, edit=str):
    named = [dataclasses.replace(x, id=f"{name}/{x.id}", text=edit(x.text)) for x in documents(8)]
    return prepare(named, path, DatabaseConfig(chunk_size=chunk_size), tokenizer)


@pytest.fixture
def served(database, tmp_path):
    db = build(tmp_path / "private-folder", database.tokenizer, "secret")
    model = model_for(db, **AIDS)
    with serving(model, db.path, block_size=4) as url, client_of(url) as http:
        yield model, db, http


def ask_all(http, **fields):
    return [http.post(f"/v1/{route}", json=body | fields) for route, body in CALLS.items()]


def test_it_fails_while_the_database_is_gone_and_then_serves_the_new_one(served, monkeypatch):
    monkeypatch.setattr(async_engine, "log", log := mock.Mock())
    model, db, http = served
    old = ask_all(http)
    assert all("secret/" in reply.text for reply in old)
    endless = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=endless) as running:
        shutil.rmtree(db.path)
        *_, last = filter(None, running.iter_lines())
    error = json.loads(last.removeprefix("data: "))["error"]
    assert error["message"] == "the database cannot be read; try again later"

    for chunk_size in (None, 16):
        if chunk_size:
            build(db.path, db.tokenizer, "unfit", chunk_size)
        replies = [http.get("/health"), *ask_all(http), *ask_all(http, document_prefixes="s")]
        assert [(x.status_code, x.json()) for x in replies] == [(503, {"error": error})] * 5
    assert ["private-folder" in str(x) for x in log.warning.call_args_list][:2] == [True, True]

    shutil.rmtree(db.path)
    new = build(db.path, db.tokenizer, "new", edit=lambda text: text.replace(" a", " j"))
    assert http.get("/health").status_code == 200
    replies = ask_all(http)
    assert all("new/" in reply.text and "secret/" not in reply.text for reply in replies)
    params = SamplingParams(max_new_tokens=4, temperature=0, logprobs=0)
    (fresh,) = Engine(model, new).generate([PROMPT], params)
    before, after = (
        x[0].json()["choices"][0]["logprobs"]["token_logprobs"] for x in (old, replies)
    )
    assert after == pytest.approx([entry.logprob for entry in fresh.logprobs], abs=1e-4)
    assert after != pytest.approx(before, abs=1e-3)


def test_a_filter_that_matches_nothing_shows_no_id_and_no_path(served):
    _, _, http = served
    for prefixes in ("other/", []):
        for reply in ask_all(http, document_prefixes=prefixes):
            assert (reply.status_code, "no document's id" in reply.text) == (400, True)
            assert not any(x in reply.text for x in ("secret", ".txt", "private-folder"))
