import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx2 as httpx
import openai
import pytest

from retro import Engine, SamplingParams
from retro.config.serving import ServerConfig
from retro.inference.core import open_core
from retro.server import replies, server
from tests.helpers import AIDS, documents
from tests.inference.engines import force_draws, force_output, model_for
from tests.server.servers import client_of, connect, message, serving, wait_for

PROMPT = "abc def ghij abc de fgh ij a bb cc dd ee"
QUESTION = [{"role": "user", "content": "abc def"}]
ENDLESS = {"prompt": "a", "max_tokens": 3900, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(llama_database):
    return Engine(model_for(llama_database, **AIDS, eos_separates_documents=False), llama_database)


@pytest.fixture(scope="module")
def url(engine):
    settings = {"cache_tokens": 4000, "max_batch_size": 4, "max_queue": 2, "max_body_bytes": 20000}
    with serving(engine.model, engine.db, **settings) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    with client_of(url) as client:
        yield client


@pytest.fixture(scope="module")
def client(url, http):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)


def sources_of(completion):
    return [
        [{"document": x.document, "text": x.text, "score": x.score} for x in chunk]
        for chunk in completion.sources
    ]


def test_the_openai_client_completes_streamed_and_not(client, engine):
    (model,) = client.models.list()
    assert client.models.retrieve(model.id).id == "my/model"
    asked = {
        "model": model.id,
        "prompt": [PROMPT, "b"],
        "n": 2,
        "max_tokens": 21,
        "seed": 5,
        "top_p": 0.9,
    }
    params = [SamplingParams(max_new_tokens=21, seed=seed, top_p=0.9) for seed in (5, 6, 5, 6)]
    expected = engine.generate([PROMPT, PROMPT, "b", "b"], params)

    whole = client.completions.create(**asked)
    assert [(x.index, x.text, x.finish_reason, x.sources) for x in whole.choices] == [
        (n, x.text, x.finish_reason, sources_of(x)) for n, x in enumerate(expected)
    ]
    assert whole.sources == sources_of(expected[0])
    assert whole.sources[0]
    assert whole.usage.prompt_tokens == len(engine.tokenizer.encode(PROMPT)) + 1
    assert whole.usage.completion_tokens == sum(len(x.token_ids) for x in expected)
    assert (PROMPT + expected[0].text).startswith("".join(whole.choices[0].chunks))

    *events, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert [chunk for event in events for chunk in event.sources] == whole.sources
    for choice in whole.choices:
        parts = [event.choices[0] for event in events if event.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(choice.token_ids) - 1) + [
            choice.finish_reason
        ]


@pytest.mark.parametrize("new", [0, 3])
def test_echo_scores_a_prompt_of_ids(client, engine, new):
    ids = engine.tokenizer.encode(PROMPT)
    params = SamplingParams(max_new_tokens=new, temperature=0, logprobs=2, prompt_logprobs=2)
    (expected,) = engine.generate([ids], params)
    (choice,) = client.completions.create(
        model="any", prompt=ids, max_tokens=new, temperature=0, echo=True, logprobs=2
    ).choices
    entries, found = expected.prompt_logprobs + expected.logprobs, choice.logprobs
    assert choice.text == PROMPT + expected.text
    assert found.token_logprobs == pytest.approx([x.logprob for x in entries], abs=1e-4)
    assert "".join(found.tokens[: len(ids)]) == PROMPT
    assert found.text_offset[: len(ids)] == [
        len("".join(found.tokens[:n])) for n in range(len(ids))
    ]
    assert found.top_logprobs[0] is None
    for token, top, entry in list(zip(found.tokens, found.top_logprobs, entries, strict=True))[1:]:
        assert top[token] == pytest.approx(entry.logprob, abs=1e-4)
        assert list(top.values())[:2] == pytest.approx(list(entry.top.values()), abs=1e-4)


def test_a_stop_string_and_a_character_may_span_events(client, engine, monkeypatch):
    force_output(monkeypatch, engine.tokenizer.encode("a☃b#$"))
    asked = {"model": "", "prompt": "", "stop": "#$"}
    texts = [event.choices[0].text for event in client.completions.create(**asked, stream=True)]
    (choice,) = client.completions.create(**asked).choices
    assert texts == ["a", "", "", "☃", "b", "", ""]
    assert (choice.text, choice.finish_reason) == ("a☃b", "stop")


def test_chat_follows_the_template_and_is_aligned(client, engine, llama):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(llama)
    ids = theirs.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    params = SamplingParams(max_new_tokens=12, temperature=0, logprobs=2)
    expected, unaligned = (engine.generate([ids], params, align=x)[0] for x in (True, False))
    asked = {"model": "", "messages": QUESTION, "max_completion_tokens": 12, "temperature": 0}

    whole = client.chat.completions.create(**asked, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert whole.sources == sources_of(expected) != sources_of(unaligned)
    assert whole.usage.prompt_tokens == len(ids)
    for found, entry in zip(choice.logprobs.content, expected.logprobs, strict=True):
        scores = [x.logprob for x in (found, *found.top_logprobs)]
        assert scores == pytest.approx([entry.logprob, *entry.top.values()], abs=1e-4)
    with client.chat.completions.stream(**asked) as stream:
        texts = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(texts) == expected.text
    assert client.chat.completions.create(
        **asked, extra_body={"align": False}
    ).sources == sources_of(unaligned)
    parts = {"role": "user", "content": [{"type": "text", "text": "and?"}]}
    asked["messages"] = [*QUESTION, choice.message.model_dump() | {"content": "a"}, parts]
    assert client.chat.completions.create(**asked).usage.prompt_tokens > 2 * len(ids)


@pytest.mark.parametrize(
    ("route", "given"),
    [("completions", {"prompt": PROMPT}), ("chat/completions", {"messages": QUESTION})],
)
def test_contexts_and_document_prefixes_choose_the_sources(http, route, given):
    def cited(**fields):
        reply = http.post(f"/v1/{route}", json=given | fields | {"max_tokens": 1}).json()
        return {passage["document"] for chunk in reply["sources"] for passage in chunk}

    assert cited(contexts=["abc", [5, 6]]) == {"context 1", "context 2"}
    assert cited(contexts=[]) == set()
    assert cited(document_prefixes="07") == {"07.txt"} != cited()


def test_search_gives_the_databases_passages(http, engine):
    query = engine.db.text("10.txt")[:40]
    found = http.post(
        "/v1/search", json={"query": query, "k": 3, "document_prefixes": ["1"]}
    ).json()["data"]
    expected = engine.db.search(query, 3, document_prefixes="1")
    assert (
        [(x["document"], x["text"]) for x in found]
        == [(x.document, x.text) for x in expected]
        != []
    )


def test_a_body_may_be_typed_or_saved_in_any_ordinary_way(http):
    clean = {"prompt": "abc", "temperature": 0}
    idle = {
        "stop": None,
        "logit_bias": {},
        "best_of": 1,
        "user": "me",
        "top_k": -1,
        "max_tokens": 16.0,
    }
    saved = "\ufeff" + json.dumps(clean | idle, indent=2).replace("\n", "\r\n")
    headers = {"Content-Type": "application/x-www-form-urlencoded"}  # as curl -d sends
    both = (
        http.post("/v1/completions", json=clean),
        http.post("/v1/completions", content=saved.encode(), headers=headers),
    )
    assert both[0].json()["choices"] == both[1].json()["choices"]


@pytest.mark.parametrize(
    ("route", "body", "status", "fragment"),
    [
        ("completions", b"{", 400, "JSON object"),
        ("completions", b"[]", 400, "JSON object"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "JSON object"),
        ("completions", b'{"prompt": ' + b"[" * 9000, 400, "recursion limit"),
        ("completions", {}, 400, "prompt must be text"),
        ("completions", {"prompt": [1.5]}, 400, "prompt must be text"),
        ("completions", {"prompt": [10**30]}, 400, "outside the vocabulary"),
        ("completions", {"prompt": "a", "temprature": 0}, 400, "temprature is not supported"),
        ("completions", {"prompt": "a", "logit_bias": {"5": 1}}, 400, "logit_bias is not"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, "`temperature` is -1"),
        ("completions", {"prompt": "a", "max_tokens": -1}, 400, "max_tokens is not valid"),
        ("completions", {"prompt": "a", "max_tokens": 10**400}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "logprobs": 21}, 400, "equal to 20"),
        ("completions", {"prompt": "a", "n": 7}, 400, "at most 6"),
        ("completions", {"prompt": "a", "document_prefixes": "z"}, 400, "no document's id"),
        ("completions", {"prompt": [5] * 3990, "stream": True}, 400, "cache of 4,000"),
        ("completions", {"prompt": "a" * 20000}, 413, "20,000 bytes"),
        ("completions", iter([b" " * 9000] * 3), 413, "20,000 bytes"),
        ("chat/completions", {"messages": []}, 400, "messages is not valid"),
        ("chat/completions", {"messages": [{"role": "user", "content": ""}]}, 400, "it is empty"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            400,
            "messages.0.content must be text",
        ),
        ("search", {"query": "a", "k": 101}, 400, "k is not valid"),
        ("embeddings", {}, 404, "/v1/embeddings"),
        ("models", {}, 405, "Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_openais_shape(http, route, body, status, fragment):
    reply = http.post(f"/v1/{route}", **{"json" if isinstance(body, dict) else "content": body})
    error = reply.json()["error"]
    assert (reply.status_code, error.keys()) == (status, {"message", "type", "param", "code"})
    assert fragment in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_disconnect_frees_everything(url, client, stream):
    before = wait_for(url, running=0)["retro_generated_tokens_total"]
    with connect(url, message(ENDLESS | {"n": 6, "stream": stream})):
        wait_for(url, running=4, waiting=2)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="", prompt="a", n=2)
    after = wait_for(url, running=0, waiting=0, free_blocks=250)["retro_generated_tokens_total"]
    assert after - before < ENDLESS["max_tokens"]
    assert client.completions.create(model="", prompt="a", n=6).usage.prompt_tokens == 1


def test_without_a_key_only_this_machines_names_are_answered(http, url):
    assert url.startswith("http://127.0.0.1:")
    statuses = [
        http.get("/health", headers={"Host": x}).status_code
        for x in ("localhost:1", "[::1]", "a.example")
    ]
    assert statuses == [200, 200, 403]


def test_a_public_server_answers_to_any_name(engine):
    with serving(engine.model, public=True) as url, client_of(url) as http:
        assert http.get("/v1/models", headers={"Host": "a.example"}).status_code == 200


def test_a_key_guards_the_api_of_a_bare_model(database):
    with serving(model_for(database), api_key="s3cret") as url, client_of(url) as http:
        assert [http.get(x).status_code for x in ("/", "/health", "/metrics", "/v1/models")] == [
            200,
            200,
            200,
            401,
        ]
        wrong, right = (
            openai.OpenAI(base_url=f"{url}/v1", api_key=x, http_client=http)
            for x in ("s3cre", "s3cret")
        )
        with pytest.raises(openai.AuthenticationError):
            wrong.completions.create(model="", prompt=[5])
        (choice,) = right.completions.create(model="", prompt=[5], max_tokens=1, logprobs=0).choices
        assert choice.logprobs.tokens == [f"token_id:{choice.token_ids[0]}"]
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            right.chat.completions.create(model="", messages=QUESTION)
        with pytest.raises(openai.BadRequestError, match="has no database"):
            right.post("/search", cast_to=object, body={"query": "a"})


@pytest.mark.parametrize(
    ("cache_tokens", "context_length", "listed"),
    [(4096, None, 64), (4096, 512, 512), (32, 512, 32)],
)
def test_the_model_is_listed_with_the_length_that_it_was_trained_for(
    engine, cache_tokens, context_length, listed
):
    model = model_for(engine.db, sequence_length=64, context_length=context_length)
    with serving(model, cache_tokens=cache_tokens) as url, client_of(url) as http:
        assert http.get("/v1/models").json()["data"][0]["max_model_len"] == listed


def joined(parts):
    """Join each field of a streamed choice."""
    first, *_, last = parts
    if isinstance(first, dict):
        return {name: joined([x[name] for x in parts]) for name in last}
    return first[:0].join(parts) if isinstance(first, str) else [y for x in parts for y in x]


@pytest.mark.parametrize("event_bytes", [64_000, 4000])
def test_a_long_prompt_is_streamed_in_short_events(http, engine, monkeypatch, event_bytes):
    monkeypatch.setattr(replies, "_MAX_EVENT_BYTES", event_bytes)
    prompt = "".join(document.text for document in documents())[: event_bytes // 12] + "\u2028"
    asked = {"prompt": prompt, "echo": True, "logprobs": 5, "max_tokens": 2, "temperature": 0}
    (whole,) = http.post("/v1/completions", json=asked).json()["choices"]
    lines = http.post("/v1/completions", json=asked | {"stream": True}).text.splitlines()
    assert max(len(line.encode()) for line in lines) < event_bytes < sum(map(len, lines)) / 5
    parts = [json.loads(line[6:])["choices"][0] for line in lines if line[6:7] == "{"]
    assert [x["finish_reason"] for x in parts] == [None] * (len(parts) - 1) + ["length"]
    for name in ("text", "token_ids", "chunks", "sources"):
        assert joined([part[name] for part in parts]) == whole[name]
    scores = joined([part["logprobs"] for part in parts])
    assert len(scores["tokens"]) == len(engine.tokenizer.encode(prompt)) + 2
    for name in ("tokens", "text_offset", "token_logprobs"):
        assert scores[name] == pytest.approx(whole["logprobs"][name], abs=1e-4)


@pytest.mark.parametrize(
    "prompt", ["Паром уходит в полдень", "フェリーは正午に出る", "a€b€€c€d€€€e"]
)
def test_each_chunk_holds_the_characters_that_end_in_it(http, engine, prompt):
    ids = engine.tokenizer.encode(prompt)
    reply = http.post("/v1/completions", json={"prompt": ids, "max_tokens": 0}).json()
    ends = [engine.tokenizer.decode(ids[:n]).rstrip("\ufffd") for n in range(8, len(ids) + 1, 8)]
    assert list(itertools.accumulate(reply["choices"][0]["chunks"])) == ends
    assert len(ends) > 2


def test_no_passage_shows_a_part_of_a_character(http):
    asked = {"prompt": "a", "max_tokens": 1, "contexts": ["フェリーは正午に出る"]}
    (passages,) = http.post("/v1/completions", json=asked).json()["sources"]
    assert [passage["text"] for passage in passages] == ["フェリーは", "午に出る"]


@pytest.mark.parametrize("is_added", [True, False])
def test_a_client_may_render_the_first_token_itself(llama_database, is_added):
    asked = {"prompt": "a", "max_tokens": 0, "echo": True, "logprobs": 0}
    with (
        serving(model_for(llama_database, bos_id=1), llama_database) as url,
        client_of(url) as http,
    ):
        reply = http.post("/v1/completions", json=asked | {"add_special_tokens": is_added})
    (first,) = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    assert (first is not None) == is_added


def test_an_engines_failure_is_not_spelt_out_to_clients(engine, monkeypatch):
    def fail(*_):
        raise OSError("cannot read /private/weights")

    force_draws(monkeypatch, fail)
    config = ServerConfig(port=0)
    with server.bind(config) as listener, ThreadPoolExecutor() as pool:
        running = server.Server(open_core(engine.model, None, config), config, listener, "", None)
        ended = pool.submit(running.run)
        with client_of(running.url) as http:
            reply = http.post("/v1/completions", json={"prompt": [5]})
    assert (reply.status_code, "private" in reply.text) == (500, False)
    assert "/private/weights" in str(ended.exception())


def test_calls_that_outlast_a_shutdown_get_an_error(engine, monkeypatch):
    monkeypatch.setattr(server, "_DRAIN_SECONDS", 0)
    with ThreadPoolExecutor() as pool:
        with serving(engine.model, engine.db, cache_tokens=4000) as url:
            asking = partial(httpx.post, json=ENDLESS, timeout=120, trust_env=False)
            reply = pool.submit(asking, f"{url}/v1/completions")
            wait_for(url, running=1)
        assert reply.result().json()["error"]["message"] == "the server was stopped"
