"""What one client can hold, and what is left for another."""

import json
import resource
import select
import tracemalloc
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from benchmarks import load
from retro.server import connections, middleware, server, tasks
from retro.server.protocol import ApiError
from retro.server.quota import Quota, Reservation
from retro.server.tasks import Task, TaskQueue
from tests.inference.engines import model_for
from tests.server.servers import client_of, connect, message, serving, status_of, wait_for
from tests.training.runs import wait_until

SMALL = {"prompt": "abc", "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}
HALF_SENT = message(SMALL)[:-1]


@pytest.fixture(scope="module")
def model(database):
    return model_for(database, num_layers=1, cross_attention_layers=(0,), encoder_num_layers=0)


@pytest.fixture(scope="module")
def url(model, database):
    with serving(model, database) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    with client_of(url) as client:
        yield client


def is_closed(connection):
    try:
        return not connection.recv(1)
    except ConnectionResetError:
        return True


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        ("completions", {"prompt": "a", "n": 288, "max_tokens": 65_000}, "262,144 tokens"),
        ("completions", {"prompt": "a", "n": 100, "max_tokens": 1000, "logprobs": 20}, "262,144"),
        ("completions", {"prompt": [5] * 1000, "n": 288}, "262,144 tokens"),
        ("completions", {"prompt": ["a"] * 288, "contexts": [[5] * 1000]}, "262,144 tokens"),
        ("completions", {"prompt": "a " * 500_000}, "524,288 bytes"),
        ("completions", {"prompt": "a", "contexts": "a " * 500_000}, "524,288 bytes"),
        ("search", {"query": "a " * 500_000}, "16384 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_past_a_limit_is_refused_in_little_memory(http, route, body, limit):
    content = json.dumps(body)
    http.post("/v1/completions", json=SMALL)  # which loads what any call needs
    tracemalloc.start()
    reply = http.post(f"/v1/{route}", content=content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (reply.status_code, limit in reply.json()["error"]["message"]) == (400, True)
    assert peak < 10 * 2**20


@pytest.mark.parametrize(
    ("heavy", "admitted"),
    [({"n": 288, "max_tokens": 900}, 1), ({"max_tokens": 1800}, 288), ({}, 8)],
    ids=["requests in one call", "requests in many", "tokens"],
)
def test_heavy_calls_leave_room_for_small_ones(url, http, heavy, admitted):
    before = wait_for(url, running=0, waiting=0)["retro_prompt_tokens_total"]
    choices, sent = admitted * heavy.get("n", 1), message(ENDLESS | heavy | {"stream": True})
    with ExitStack() as stack:
        for _ in range(admitted):
            stack.enter_context(connect(url, sent))
        wait_for(url, prompt_tokens_total=before + choices)
        assert http.post("/v1/completions", json=ENDLESS | heavy).status_code == 429
        assert http.post("/v1/completions", json=SMALL).json()["usage"]["completion_tokens"] == 1
        assert http.post("/v1/search", json={"query": "03"}).json()["data"]
        now = load.metrics(url)
        assert now["retro_running"] + now["retro_waiting"] == choices


def test_each_size_has_a_spare_share_of_a_full_quota():
    quota = Quota(64, 3200, "tokens")
    quota.reserve(large := Reservation("large", 64, 3200))
    quota.reserve(Reservation("small", 2, 10))
    quota.reserve(Reservation("medium", 1, 100))
    for refused in (
        Reservation("small", 1, 5),
        Reservation("medium", 1, 1),
        Reservation("other", 1, 101),
    ):
        with pytest.raises(ApiError, match="try again"):
            quota.reserve(refused)
    quota.release(large)
    quota.reserve(Reservation("small", 61, 3090))


def test_long_tasks_get_half_of_the_time_and_hold_up_no_short_one(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(tasks, "time", clock)

    def work(pauses, seconds):
        for _ in range(pauses):
            clock.now += seconds
            yield

    queue, stepping = TaskQueue(wake=lambda: None), 0
    oldest = Task(work(3, 0.4), 10**6)
    queue.pending += [oldest, *(Task(work(99, 0.4), 10**5) for _ in range(9))]
    for _ in range(60):
        queue.pending.append(short := Task(work(2, 0.001), 100))
        started = clock.now
        queue.run_turn(has_steps=True)
        assert short.result.done()
        assert clock.now - started < 0.5
        clock.now, stepping = clock.now + 0.1, stepping + 0.1
    assert oldest.result.done()
    assert 0.45 < stepping / clock.now < 0.55


def test_long_tasks_leave_time_for_the_connections(monkeypatch):
    pauses = []
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=pauses.append)
    monkeypatch.setattr(tasks, "time", clock)

    def work():
        clock.now += 1
        yield

    queue = TaskQueue(wake=lambda: None)
    for cost in (100, 10**6):
        queue.pending = [Task(work(), cost)]
        queue.run_turn(has_steps=False)
    assert pauses == [pytest.approx(0.2)]


@pytest.mark.parametrize("sent", [b"", HALF_SENT[:30], HALF_SENT], ids=["none", "head", "body"])
def test_a_request_that_does_not_come_times_out(url, monkeypatch, sent):
    monkeypatch.setattr(connections, "_REQUEST_SECONDS", 0.05)
    with connect(url, sent) as connection:
        assert is_closed(connection)


def test_a_call_that_is_being_answered_does_not_time_out(url, monkeypatch):
    monkeypatch.setattr(connections, "_REQUEST_SECONDS", 1)
    with connect(url, message(ENDLESS)) as answered, connect(url, b"") as silent:
        assert is_closed(silent)
        assert not select.select([answered], [], [], 0)[0]


def test_silent_connections_give_way_before_descriptors_run_out(trained):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, hard))  # which the server inherits
        try:
            url, process = stack.enter_context(load.serving(trained, "--precision=32"))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        streaming = stack.enter_context(connect(url, message(ENDLESS | {"stream": True})))
        assert status_of(streaming) == 200
        stalled = [stack.enter_context(connect(url, x)) for x in [b"", HALF_SENT] * 250]
        with connect(url, b"not HTTP\r\n\r\n") as garbled, client_of(url) as http:
            assert (status_of(garbled), http.get("/health").status_code) == (400, 200)
        assert is_closed(stalled[0])
        wait_for(url, running=1)

        process.terminate()
        assert "Finishing the open requests" in process.stderr.readline()
        process.terminate()
        process.wait(connections._REQUEST_SECONDS / 2)
        assert len(process.stderr.read().splitlines()) <= 1


def test_an_unread_reply_gives_way_to_a_new_connection(model, monkeypatch):
    monkeypatch.setattr(server, "connection_limit", lambda _: 2)
    monkeypatch.setattr("retro.server.replies.to_json", lambda _: b" " * 2**25)  # fills the socket
    paused, pause = [], connections.Connection.pause_writing
    monkeypatch.setattr(connections.Connection, "pause_writing", lambda x: paused.append(pause(x)))
    with serving(model) as url, ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(connect(url, message({"prompt": [5]})))
        wait_until(lambda: len(paused) == 2, 120)
        assert stack.enter_context(client_of(url)).get("/health").status_code == 200


def test_few_requests_may_be_sent_ahead_of_their_answers(url):
    with connect(url, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n" * 50) as connection:
        assert connection.makefile("rb").read().count(b"200 OK") == 9


def test_the_page_is_served_without_opening_a_file(http, monkeypatch):
    assert http.get("/page.js").status_code == 200
    monkeypatch.setattr("io.open", None)
    monkeypatch.setattr("builtins.open", None)
    assert http.get("/page.css").headers["content-type"].startswith("text/css")


def test_half_sent_bodies_hold_a_limited_number_of_bytes(model, monkeypatch):
    monkeypatch.setattr(server, "_LARGEST_BODIES", 2)
    large = message(SMALL | {"user": "a" * 90_000})
    with serving(model, max_body_bytes=100_000) as url, ExitStack() as stack:
        stalled = [stack.enter_context(connect(url, large[:-1])) for _ in range(3)]
        (refused,), _, _ = select.select(stalled, [], [], 60)
        assert status_of(refused) == 429
        with connect(url, message({"prompt": [5]})) as small:
            assert status_of(small) == 200


@pytest.mark.parametrize(("chunk_bytes", "status"), [(1, 400), (300, 200)])
def test_a_body_may_not_come_in_thousands_of_tiny_chunks(url, chunk_bytes, status):
    head = b"POST /v1/search HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunks = [*[b" " * chunk_bytes] * 1100, b'{"query": "a"}', b""]
    with connect(url, head + b"".join(b"%x\r\n%s\r\n" % (len(x), x) for x in chunks)) as sent:
        assert status_of(sent) == status


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_stops_reading_is_dropped(url, monkeypatch, stream):
    monkeypatch.setattr(middleware, "_UNREAD_SECONDS", 0.2)
    monkeypatch.setattr("retro.server.replies.to_json", lambda _: b" " * 2**25)  # fills the socket
    monkeypatch.setattr(connections, "_REQUEST_SECONDS", 1000)
    dropped, drop = [], connections.Connection.drop
    monkeypatch.setattr(connections.Connection, "drop", lambda x: dropped.append(drop(x)))
    with connect(url, message(SMALL | {"stream": stream})) as connection:
        wait_until(lambda: dropped, 120)
        assert len(connection.makefile("rb").read()) < 2**25
