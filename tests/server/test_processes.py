"""`retro serve` and `retro.serve` themselves, on one rank and on several."""

import logging
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx2 as httpx
import openai
import pytest

import retro
from benchmarks.load import serving
from retro import Engine, SamplingParams
from retro.config.serving import ServerConfig
from retro.server.server import bind
from tests.helpers import run_command
from tests.ranks import free_port, on_ranks
from tests.server.servers import client_of, wait_for

ASKED = {"prompt": "abc def ghij abc de fgh", "max_tokens": 20, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def expected(trained, database):
    params = SamplingParams(max_new_tokens=20, seed=3, ignore_eos=True)
    return (
        Engine(trained, database, precision="32").generate([ASKED["prompt"]], params)[0].token_ids
    )


@pytest.fixture
def callers_handler():
    """A script's own handler of SIGINT and SIGTERM."""
    handler = mock.Mock()
    earlier = {x: signal.signal(x, handler) for x in (signal.SIGINT, signal.SIGTERM)}
    yield handler
    for number, original in earlier.items():
        signal.signal(number, original)


@pytest.mark.parametrize("ending", ["stop", "signal"])
def test_a_script_learns_the_address_and_keeps_its_handlers(
    trained, database, expected, callers_handler, ending, tmp_path, monkeypatch
):
    monkeypatch.delenv("RETRO_API_KEY", raising=False)
    log_file, replies = logging.FileHandler(tmp_path / "log", mode="w"), []

    def ask(server):
        try:
            with client_of(server.url) as http:
                replies.append(http.post("/v1/completions", json=ASKED).json())
        finally:
            if ending == "stop":
                server.stop()
            else:
                os.kill(os.getpid(), signal.SIGTERM)

    retro.serve(trained, database, precision="32", port=0, on_ready=ask)
    (reply,) = replies
    assert reply["choices"][0]["token_ids"] == expected
    assert any(reply["sources"])
    assert signal.getsignal(signal.SIGINT) is signal.getsignal(signal.SIGTERM) is callers_handler
    assert not callers_handler.called
    log_file.emit(logging.makeLogRecord({"msg": "still open"}))
    log_file.close()
    assert (tmp_path / "log").read_text() == "still open\n"


def test_when_a_worker_dies_open_requests_fail_and_the_server_exits(trained, database, expected):
    words = trained, "--db", database.path, "--precision=32", "--tensor-parallel=2"
    with serving(*words) as (url, process), client_of(url) as http, ThreadPoolExecutor() as pool:
        assert (
            http.post("/v1/completions", json=ASKED).json()["choices"][0]["token_ids"] == expected
        )
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=http)
        endless = {
            "model": "",
            "prompt": "a",
            "max_tokens": 60000,
            "extra_body": {"ignore_eos": True},
        }
        whole = pool.submit(client.completions.create, **endless)
        events = client.completions.create(**endless, stream=True)
        wait_for(url, running=2)
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(workers[1]), signal.SIGKILL)

        with pytest.raises(openai.APIError, match="the engine failed"):
            list(events)
        with pytest.raises(openai.InternalServerError, match="the engine failed"):
            whole.result()
        assert process.wait(120) == 2
        (line,) = process.stderr.read().splitlines()
        assert line.startswith("retro: error: worker 1 ended by signal 9")
        assert [Path(f"/proc/{pid}").exists() for pid in workers] == [False, False]


def serve_and_ask(model, db, port):
    found = []

    def ask():
        """Send the signal in mid-stream. The answer must still be whole."""
        transport = httpx.HTTPTransport(retries=9)
        with httpx.Client(transport=transport, timeout=120, trust_env=False) as http:
            client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="key", http_client=http
            )
            for event in client.completions.create(
                model="", prompt="", stream=True, extra_body=ASKED
            ):
                if not found:
                    os.kill(os.getpid(), signal.SIGTERM)
                found.extend(event.choices[0].token_ids)

    os.environ["RETRO_API_KEY"] = "key"
    asking = threading.Thread(target=ask if os.environ["RANK"] == "0" else None)
    asking.start()
    result = run_command(
        "serve", model, "--db", db, "--port", port, "--precision=32", "--tensor-parallel=2"
    )
    asking.join()
    return result.status, found, " in fp32 at " in result.stderr


def test_under_torchrun_the_first_rank_serves_and_drains_on_a_signal(trained, database, expected):
    results = on_ranks(2, serve_and_ask, trained, database.path, free_port())
    assert results == [(0, expected, True), (0, [], False)]


def test_a_taken_port_or_an_empty_key_is_refused(trained, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run_command("serve", trained, "--port", port).assert_refused(
            port, "another --host or --port"
        )
        monkeypatch.setenv("RETRO_API_KEY", "")
        run_command("serve", trained, "--port", port).assert_refused("RETRO_API_KEY is empty")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_no_other_machine_is_served_without_a_key_unless_that_is_asked_for(host, monkeypatch):
    monkeypatch.delenv("RETRO_API_KEY", raising=False)
    with mock.patch("socket.socket") as made:  # so that nothing really listens there
        run_command("serve", "no-such-model", "--host", host).assert_refused(
            "RETRO_API_KEY", "--public"
        )
        assert not made.called
        bind(ServerConfig(host=host, public=True))
        bind(ServerConfig(host=host), "key")
        assert made.return_value.bind.call_count == 2
