"""Fine-tuning on prompts with their completions, and scoring the answers."""

import json
import random

import numpy as np
import pytest
import torch

from retro import Engine, RetroError, RetroModel, SamplingParams
from retro.corpus.pairs import Pair
from retro.datasets.pairs import PairDataset
from retro.evaluation.answers import match_and_f1
from tests.helpers import AIDS, documents, lively_model, run_command, succeed
from tests.inference.engines import force_draws
from tests.ranks import on_ranks
from tests.training.runs import assert_same_outcome, curve

TEXT = "".join(text for _, text in documents(5))
PAIRS = [
    Pair("a", TEXT[:9], TEXT[9:80], None),
    Pair("b", TEXT[100:160], " abc", (TEXT[140:200], "abc")),
    Pair("c", "", "j", ()),
    Pair("d", TEXT[200:250], TEXT[250:290], None),
]
BRIEF = ("trainer.accelerator=cpu", "trainer.precision=32", "trainer.log_every_n_steps=1")


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def start(database, tmp_path_factory):
    """A model's folder, and the options that give it `PAIRS`."""
    folder = tmp_path_factory.mktemp("pairs")
    changes = {"learned_positions": 64, "sequence_length": 64, "positions_restart": True}
    changes["suffix_head"] = True
    model = lively_model(**database.model_settings(), **AIDS, **changes, neighbor_ranks=2, bos_id=2)
    model.tokenizer = database.tokenizer
    model.save_pretrained(folder / "model")
    file = write(folder / "pairs.jsonl", (pair._asdict() for pair in PAIRS))
    return folder / "model", ("--db", database.path, "--data", file)


def losses_in_engine(model, database, pair, monkeypatch):
    """Score the completion and end-of-text, as the engine meets them one by one."""
    tokens, *_ = encoded = PairDataset([pair], model.config, None, database).encoded[0]
    wanted, losses = tokens[encoded.prompt_length :].tolist(), []
    assert database.tokenizer.decode(wanted) == pair.completion
    assert wanted[-1] == model.config.eos_id

    def follow(logits, position):
        losses.append(-logits.log_softmax(-1)[wanted[len(losses)]].item())
        return wanted[len(losses) - 1]

    force_draws(monkeypatch, follow)
    engine = Engine(model, database, speculate=False)
    engine.generate([pair.prompt], align=True, contexts=[pair.contexts])
    return losses


def test_training_scores_what_the_engine_would_of_the_completions_alone(
    start, database, tmp_path, monkeypatch
):
    folder, data = start
    words = "trainer.max_steps=1", "data.global_batch_size=4", "data.micro_batch_size=2"
    succeed("train", "--init", folder, *data, "--out", tmp_path, *BRIEF, *words)
    scores = run_command("eval", folder, *data, "--precision", 32, "--json").json()
    model = RetroModel.from_pretrained(folder)
    losses = [x for pair in PAIRS for x in losses_in_engine(model, database, pair, monkeypatch)]
    assert curve(tmp_path)[0]["train_loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    assert scores["retrieval"]["loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    assert (scores["pairs"], scores["tokens"]) == (4, len(losses))
    assert len({scores[name]["loss"] for name in ("retrieval", "random", "off")}) == 3


@pytest.mark.parametrize("length", [1, 7, 8, 9])
def test_the_first_new_token_of_an_aligned_prompt_reads_its_contexts(start, monkeypatch, length):
    seen = []
    force_draws(monkeypatch, lambda logits, position: seen.append(logits) or 5)
    prompts, contexts = [list(range(10, 10 + length))] * 4, [["abc"], [[20, 21]], [], None]
    engine = Engine(start[0], precision="32")
    found = engine.generate(
        prompts, SamplingParams(max_new_tokens=1), align=True, contexts=contexts
    )
    assert [[passage.text for passage in x.sources[-1]] for x in found[::2]] == [["abc"], []]
    assert len(found[0].sources) == -(-length // 8)
    assert not torch.allclose(seen[0], seen[1])
    off = engine.model(torch.tensor(prompts[:1])).logits[0, -1]
    torch.testing.assert_close(seen[2:], [off, off])
    # Contexts imply alignment, and may be passages.
    engine.generate(prompts[:1], SamplingParams(max_new_tokens=1), contexts=found[1].sources[-1:])
    torch.testing.assert_close(seen[-1], seen[1])
    for wrong in ([["abc"]], "abcd", [3] * 4, [{"text": "abc"}] * 4):
        with pytest.raises(RetroError, match="or None, for each of 4 prompts"):
            engine.generate(prompts, contexts=wrong)


def tune_under_each(layouts, folder, data, out):
    for number, layout in enumerate(layouts):
        words = "--out", out / str(number), "trainer.max_steps=3", "data.global_batch_size=4"
        succeed("train", "--init", folder, *data, *words, *BRIEF, *layout.split())


TEXTS = "names", "precision"


def score_under(layout, folder, data):
    result = succeed("eval", folder, *data, "--precision", 32, "--json", *layout)
    return result.stdout and {k: v for k, v in result.json().items() if k not in TEXTS}


def test_every_layout_gives_the_same(start, tmp_path):
    layouts = ["", "parallel.pipeline=2", "parallel.context=2", "parallel.tensor=2"]
    on_ranks(2, tune_under_each, layouts, *start, tmp_path)
    tune_under_each([""], *start, tmp_path / "alone")
    for number in range(len(layouts)):
        assert_same_outcome(tmp_path / str(number), tmp_path / "alone/0", tolerance=5e-4)
    for layout in (["--devices", 2], ["--tensor-parallel", 2]):
        found, silent = on_ranks(2, score_under, layout, *start)
        torch.testing.assert_close(found, score_under([], *start), atol=1e-4, rtol=1e-4)
        assert not silent


def test_given_contexts_need_no_database(start, tmp_path):
    folder, (_, _, _, searching) = start
    file = write(tmp_path / "given.jsonl", (pair._asdict() for pair in PAIRS[1:3]))
    words = "train", "--init", folder, "--out", tmp_path / "run", *BRIEF, "trainer.max_steps=1"
    run_command(*words, "--data", searching).assert_refused("pairs.jsonl:1 has no contexts")
    run_command(*words, "--data", file, "data.sequence_length=8").assert_refused(
        "given.jsonl:1 takes", "data.sequence_length is 8"
    )
    words += ("data.neighbor_dropout=0.5",)
    assert "lack their passages" in succeed(*words, "--data", file).stderr
    assert "Exact match" in succeed("eval", tmp_path / "run", "--data", file).stdout
    write(file, [PAIRS[1]._asdict()])
    run_command(*words, "--data", file).assert_refused("--data holds other text")
    asked = "generate", tmp_path / "run", "--prompt", "a", "--align", "--context", "abc", "--json"
    assert run_command(*asked).json()["sources"][0][0]["text"] == "abc"


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        (" The Eiffel  Tower.\nQ: Next?", "eiffel tower", (1, 1)),
        ("«Paris»", "PARIS", (1, 1)),
        ("tower tower of London", "the tower", (0, 0.4)),
        ("one\ntwo", "one\nthree", (0, 0.5)),
        ("", "A", (0, 0)),
        ("a.", "A", (1, 1)),
        ("+", "-", (0, 0)),
    ],
)
def test_exact_match_and_f1(answer, reference, expected):
    assert match_and_f1(answer, reference) == pytest.approx(expected)


@pytest.mark.parametrize("choice", [None, "model=tiny"])
def test_pairs_get_match_attention_only_if_it_is_asked_for(start, database, tmp_path, choice):
    _, (*_, file) = start
    words = "train", "--db", database.path, "--data", file, *BRIEF, "trainer.max_steps=1"
    said = succeed(*words, "--out", tmp_path, *filter(None, [choice])).stderr
    assert ("answers questions poorly" in said) == bool(choice)
    assert ("lack their passages" in said) == bool(choice)


def test_a_plan_takes_the_preset_that_training_would(database, tmp_path):
    file = write(tmp_path / "pairs.jsonl", [{"prompt": "a", "completion": "b"}])
    plans = [
        run_command("plan", "--db", database.path, *words, "--json").json()["parameters"]
        for words in (["--data", file], ["model=pairs"], [])
    ]
    assert plans[0] == plans[1] != plans[2]


def test_a_tuned_model_answers_from_the_database_alone(tmp_path):
    rng = random.Random(0)
    names = rng.sample(range(10**5, 10**6), 640)

    def files(name, keys, *options):
        facts = {key: "".join(rng.choices("abcdefghijklmnop", k=3)) for key in keys}
        corpus = write(
            tmp_path / f"{name}.jsonl", ({"text": f"{k}={v}."} for k, v in facts.items())
        )
        succeed("prepare", corpus, "--out", tmp_path / name, "--chunk-size", 8, *options)
        pairs = ({"prompt": f"{key}?", "completion": value} for key, value in facts.items())
        return "--db", tmp_path / name, "--data", write(tmp_path / f"{name}-pairs.jsonl", pairs)

    # Nothing but bytes, so that an answer is spelt as it is in its fact.
    (tmp_path / "letters").write_text("x y z")
    tokens = "--validation-fraction", 0
    succeed("prepare", tmp_path / "letters", "--out", tmp_path / "bytes", *tokens)
    tokens = "--tokenizer", tmp_path / "bytes"
    small = "model.hidden_size=32", "model.num_layers=2", "model.num_neighbors=2"
    schedule = "trainer.max_steps=200", "optimizer.lr=1e-2", "optimizer.warmup_steps=10"
    run = tmp_path / "run"
    succeed(
        "train",
        *files("known", names[40:], *tokens),
        "--out",
        run,
        *BRIEF,
        *small,
        "data.global_batch_size=16",
        *schedule,
    )
    for name in ("new", "changed"):  # the same keys twice, with other values
        scores = run_command("eval", run, *files(name, names[:40], *tokens), "--json").json()
        assert scores["retrieval"]["exact_match"] >= 0.9
        assert max(scores[x]["exact_match"] for x in ("random", "off")) < 0.1
