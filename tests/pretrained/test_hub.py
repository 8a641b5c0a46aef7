"""Models by name, from a hub that the test serves and that fails as real ones do."""

import hashlib
import json
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import torch

from retro import Database, Engine, RetroError, RetroModel, SamplingParams
from retro.tokenizer import load_tokenizer
from tests.helpers import edit_json, run_command
from tests.hugging_face import CHAT_TEMPLATE, tiny_model

NAME, COMMIT = "someone/tiny", "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, (*_, revision, name) = self.server, unquote(self.path).split("/")
        commit = hub.branches.get(revision, revision)
        folder = hub.commits.get(commit, hub.folder)
        fault, path = hub.faults.get(name), folder / name
        if "/resolve/" in self.path and commit not in hub.commits:
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            self.end_headers()
            return
        if self.command == "GET":
            hub.branches |= hub.moves.pop(name, {})
        if fault == "hang up":
            return
        if fault == "time out":
            hub.closing.wait(0.3)
            return
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(fault if isinstance(fault, int) else 200 if content else 404)
        if content or not hub.is_mirror:
            self.send_header("X-Repo-Commit", commit)
        if not (content or fault or hub.is_mirror):
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET" and fault != "cut":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """It has `NAME`, whose second end token only the generation config knows."""
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = shutil.copytree(llama, tmp_path / "hub")
    server.faults, server.is_mirror, server.closing = {}, False, threading.Event()
    server.commits, server.branches, server.moves = {COMMIT: server.folder}, {"main": COMMIT}, {}
    edit_json(server.folder / "generation_config.json", eos_token_id=[0, 7])
    address = f"http://127.0.0.1:{server.server_port}"
    files = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for module in (file_download, _http):  # which wait between their tries
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=lambda _: None))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.closing.set()
    server.shutdown()
    server.server_close()


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def assert_loads_whole():
    model = RetroModel.from_pretrained(NAME)
    assert model.config.stop_ids == (7,)
    assert model.tokenizer.chat["chat_template"] == CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        ("generation_config.json", 503),
        ("generation_config.json", "hang up"),
        ("tokenizer.json", 503),
        ("tokenizer.json", 401),
        ("tokenizer_config.json", 429),
        ("chat_template.jinja", 403),
        ("chat_template.jinja", "cut"),
        ("special_tokens_map.json", 500),  # which does not exist, as no one can know
        ("model.safetensors", 502),
    ],
)
def test_a_file_that_fails_to_arrive_is_an_error(hub, tmp_path, file, fault):
    hub.faults[file] = fault
    run_command("convert", NAME, "--out", tmp_path / "m").assert_refused(NAME, file)
    assert not (tmp_path / "m").exists()
    hub.faults.clear()
    assert_loads_whole()


def test_a_model_object_does_not_go_without_a_tokenizer_that_fails_to_arrive(hub):
    theirs = tiny_model("llama")
    theirs.config.name_or_path, hub.faults["tokenizer.json"] = NAME, 503
    with pytest.raises(RetroError, match=r"tokenizer\.json.*status 503"):
        RetroModel.from_pretrained(theirs)


def test_a_name_that_the_hub_denies_may_be_a_mistyped_path(hub):
    hub.faults["config.json"] = 403
    run_command("serve", "rnu").assert_refused("rnu does not exist here", "status 403")


def test_a_tokenizer_does_not_go_without_a_file_that_times_out(hub, monkeypatch):
    load_tokenizer(NAME)
    next(hub.folder.parent.glob("cache/*/snapshots/*/chat_template.jinja")).unlink()
    hub.faults["chat_template.jinja"] = "time out"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.05)
    monkeypatch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 0.05)
    with pytest.raises(RetroError, match=r"chat_template\.jinja.*Timeout"):
        load_tokenizer(NAME)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_file_that_does_not_exist_is_absent(hub, is_mirror):
    hub.is_mirror = is_mirror
    for file in ("generation_config.json", "tokenizer.json"):
        (hub.folder / file).unlink()
    model = RetroModel.from_pretrained(NAME)
    assert (model.config.stop_ids, model.tokenizer) == ((), None)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_complete_cache_needs_no_hub(hub, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror  # which leaves no record of the files that do not exist
    assert_loads_whole()
    if not is_mirror:
        hub.faults = dict.fromkeys(("tokenizer.json", "added_tokens.json"), 503)
        assert_loads_whole()
    stop(hub)
    assert_loads_whole()
    go_offline(monkeypatch)
    assert_loads_whole()


def test_a_cache_that_a_failure_left_is_not_taken_for_complete(hub, monkeypatch):
    hub.faults["tokenizer.json"] = 503
    with pytest.raises(RetroError, match="status 503"):
        RetroModel.from_pretrained(NAME)
    go_offline(monkeypatch)
    with pytest.raises(RetroError, match="no tokenizer in the cache"):
        RetroModel.from_pretrained(NAME)


def publish(hub, folder, *branches):
    """Make `folder` a new commit, to which `branches` then point. Return its hash."""
    commit = str(len(hub.commits) + 1) * 40
    hub.commits[commit] = folder
    hub.branches |= dict.fromkeys(branches, commit)
    return commit


def assert_same_weights(name, folder):
    found, expected = (RetroModel.from_pretrained(x).state_dict() for x in (name, folder))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("file_bytes", [10**9, 50_000])
def test_a_retro_loads_by_name(hub, trained, database, tmp_path, monkeypatch, file_bytes):
    monkeypatch.setattr("retro.checkpoint.tensors.MAX_FILE_BYTES", file_bytes)
    RetroModel.from_pretrained(trained).save_pretrained(tmp_path / "shared")
    config = tmp_path / "shared" / "config.json"  # as an editor may save it
    config.write_text(json.dumps(json.loads(config.read_text()), sort_keys=True, indent=4))
    publish(hub, tmp_path / "shared", "main")
    assert load_tokenizer(NAME).fingerprint == database.tokenizer.fingerprint
    assert_same_weights(NAME, trained)
    assert RetroModel.from_pretrained(NAME).recipe[0]["steps"] == 80
    go_offline(monkeypatch)
    request = [database.text("03.txt")[:60]], SamplingParams(max_new_tokens=9, temperature=0)
    assert Engine(NAME, database).generate(*request) == Engine(trained, database).generate(*request)


def test_the_commands_on_its_card_work_by_name(hub, trained, corpus, tmp_path, monkeypatch):
    publish(hub, trained / "model", "v1")
    monkeypatch.chdir(tmp_path)
    card, name = (trained / "model" / "README.md").read_text(), f"{NAME}@v1"
    for line in card.partition("```sh\n")[2].partition("\n```")[0].splitlines():
        words = ({"MODEL": name, "my-documents": corpus}.get(x, x) for x in shlex.split(line)[1:])
        assert run_command(*words).status == 0, line
    assert Database.open("db").chunk_size == 8
    assert run_command("eval", name, "--db", "db").status == 0
    brief = "trainer.max_steps=1", "trainer.accelerator=cpu", "optimizer.base_lr=0"
    assert run_command("train", "--init", name, "--db", "db", "--out", "run", *brief).status == 0
    assert [run["steps"] for run in RetroModel.from_pretrained("run").recipe] == [80, 1]
    shutil.rmtree("run/model")
    assert RetroModel.from_pretrained("run").config.retrieves  # with its frozen base from the Hub


def test_a_name_may_give_a_branch_or_a_commit(hub, trained, llama):
    commit = publish(hub, trained / "model", "v1.0")
    for revision, folder in (("v1.0", trained), (commit, trained), ("main", llama)):
        assert_same_weights(f"{NAME}@{revision}", folder)
    assert RetroModel.from_pretrained(f"{NAME}@main").config.original_name == f"{NAME}@main"
    run_command("serve", f"{NAME}@v2").assert_refused("names no revision of someone/tiny")


def test_all_files_are_of_one_commit(hub, trained, llama):
    hub.moves["config.json"] = {"main": publish(hub, trained / "model")}
    assert_same_weights(NAME, llama)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.model"])
def test_a_retro_that_was_uploaded_in_part_is_refused(hub, trained, tmp_path, file):
    publish(hub, shutil.copytree(trained / "model", tmp_path / "part"), "main")
    (tmp_path / "part" / file).unlink()
    run_command("serve", NAME).assert_refused(NAME, file)


def test_lm_eval_takes_its_own_argument_for_a_revision(hub, trained):
    from retro.evaluation.harness import RetroLM

    publish(hub, trained / "model", "v1")
    assert RetroLM.create_from_arg_string(f"pretrained={NAME},revision=v1").model.config.retrieves
    with pytest.raises(RetroError, match="only a name on the Hub"):
        RetroLM(trained, revision="v1")


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_keeps_to_the_commit_that_it_began_with(hub, trained, llama_database, tmp_path, rank):
    words = "train", "--init", NAME, "--db", llama_database.path, "--out", tmp_path / "run"
    words += "trainer.accelerator=cpu", "data.sequence_length=16", f"model.lora_rank={rank}"
    assert run_command(*words, "trainer.max_steps=1").status == 0
    shutil.rmtree(tmp_path / "run" / "model")
    publish(hub, trained / "model", "main")
    (run,) = RetroModel.from_pretrained(tmp_path / "run").recipe  # from its checkpoint
    assert (run["init"], run["steps"]) == (f"{NAME}@{COMMIT}", 1)
    assert "Resuming" in run_command(*words, "trainer.max_steps=2").stderr
    assert f"Base | `{NAME}@{COMMIT}`;" in (tmp_path / "run/model/README.md").read_text()


def test_a_model_object_is_named_only_if_the_hub_knows_the_name(hub):
    theirs = tiny_model("llama")
    theirs.config.name_or_path = NAME
    assert RetroModel.from_pretrained(theirs).config.original_name == NAME
    theirs.config.name_or_path, hub.faults["config.json"] = "private/folder", 401
    assert RetroModel.from_pretrained(theirs).config.original_name is None
