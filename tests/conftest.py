import logging
import os

import pytest
import torch
from hypothesis import settings

from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus
from retro.ops.backends.cpu.build import library
from retro.retrieval.build.prepare import prepare
from retro.tokenizer import load_tokenizer
from tests.helpers import ROOT, SMALL_RUN, documents, run_command
from tests.hugging_face import save_with_tokenizer
from tests.speed import speed_up

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# The tensors are tiny, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if not os.environ.get("RETRO_DOWNLOAD"):
    os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Inductor would spend half a minute on trial builds for each instruction set.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
# Ranks are forked from a process that has asked whether there is a GPU.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# NVIDIA's containers turn TF32 on, which is too coarse for the bounds in fp32.
os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
torch.set_float32_matmul_precision("highest")
speed_up()

# These start first, so that short files fill the end and the workers finish together.
LONG_FILES = (
    "training/test_run.py",
    "training/test_layouts.py",
    "api/test_workflows.py",
    "parallel/test_split_models.py",
    "training/test_pairs.py",
    "training/test_cuda_step.py",
    "compat/nemo/test_distributed.py",
    "test_manual.py",
    "test_extending.py",
    "training/test_launching.py",
    "cli/test_doctor.py",
    "ops/test_selftest.py",
    "server/test_processes.py",
    "inference/test_tensor_parallel.py",
    "server/test_load.py",
    "inference/test_replays.py",
    "inference/test_batching.py",
    "inference/test_engine.py",
    "training/test_lightning.py",
    "ops/test_triton.py",
    "model/test_retro.py",
    "cli/test_commands.py",
    "training/test_interruptions.py",
    "training/test_retrofit.py",
    "planning/test_plan.py",
    "pretrained/test_families.py",
    "training/test_lora.py",
    "retrieval/test_interruptions.py",
    "attention/test_ring.py",
    "retrieval/test_neighbors.py",
    "cli/test_bad_input.py",
    "convert/test_nemo_model.py",
    "retrieval/test_edits.py",
    "server/test_limits.py",
)


def pytest_sessionstart(session):
    library()  # before any worker or rank starts, or each would compile the kernels


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {ROOT / "tests" / name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for name, text in documents():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="session")
def database(corpus, tmp_path_factory):
    settings = DatabaseConfig(vocab_size=401, chunk_size=8, validation_fraction=0.15)
    return prepare(Corpus((corpus,)), tmp_path_factory.mktemp("built") / "db", settings)


@pytest.fixture(scope="session")
def trained(database, tmp_path_factory):
    """A finished run, long enough to have learnt to copy."""
    out = tmp_path_factory.mktemp("trained") / "run"
    result = run_command(
        "train", "--db", database.path, "--out", out, *SMALL_RUN, "trainer.max_steps=80"
    )
    assert result.status == 0, result.stderr
    return out


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A Hugging Face folder, with an untied head and three key-value heads."""
    return save_with_tokenizer(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama_database(llama, corpus, tmp_path_factory):
    settings = DatabaseConfig(chunk_size=8, validation_fraction=0.15)
    folder = tmp_path_factory.mktemp("built") / "db"
    return prepare(Corpus((corpus,)), folder, settings, load_tokenizer(llama))


@pytest.fixture
def logged():
    """The messages that the library logs, as pytest's own capture is switched off."""
    messages, logger, handler = [], logging.getLogger("retro"), logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(level)
