"""Each mistake gives one line that names its cause, and leaves nothing behind."""

import shlex

import pytest

from tests.helpers import files_in, run_command

STAGES = "plan parallel.pipeline=2 trainer.devices=2"
TRAIN = "train --db {db} --out new/run"


@pytest.fixture(scope="module")
def places(tmp_path_factory, corpus, database, trained):
    folder = tmp_path_factory.mktemp("inputs")
    for name, texts in {"empty": [], "two": ["a b", "a c"]}.items():
        (folder / name).mkdir()
        for number, text in enumerate(texts):
            (folder / name / f"{number}.txt").write_text(text)
    for name, words in {
        "other_tokens": (corpus, "--chunk-size", 8),
        "other_chunks": (corpus, "--chunk-size", 4, "--tokenizer", trained),
        "lonely": (folder / "two",),
    }.items():
        assert run_command("prepare", *words, "--out", folder / name).status == 0
    return {"inputs": folder, "corpus": corpus, "db": database.path, "run": trained}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("trian", "invalid choice: 'trian'"),
        ("prepare absent --out new/db", "absent does not exist"),
        ("prepare {inputs}/empty --out new/db", "there is no utf-8 text"),
        ("prepare {corpus} --out new/db --passage-words 5", "--passage-words is 5"),
        ("prepare {corpus} --out new/db --metadata-field a", "correct --metadata-field"),
        ("ask {run} --db {db}", "QUESTION is missing"),
        ("ask {run} --db {db} -k -1 why", "k is -1"),
        ("db search {db} abc --reranker ./absent", "reranker ./absent does not exist"),
        ("prepare {corpus} --otu new/db", "did you mean --out?"),
        ("prepare {corpus} --out {inputs}", "already holds something else"),
        ("prepare {corpus} --out {db}", "built from other text or settings"),
        ("prepare {corpus} --out new/db --text-field body", "--text-field is for JSON Lines"),
        ("prepare {corpus} --out {corpus}/00.txt/db", "00.txt"),
        ("prepare {corpus} --out new/db --chunk-size 0", "--chunk-size is 0"),
        ("prepare {corpus} --out new/db --vocab-size 10", "--vocab-size is 10"),
        ("prepare {corpus} --out new/db --validation-fraction 1", "--validation-fraction is 1"),
        ("prepare {corpus} --out new/db --encoding utf-9", "--encoding utf-9"),
        ("prepare {corpus} --out new/db --tokenizer ./absent", "absent does not exist"),
        ("prepare {corpus} --out new/db --tokenizer {db} --vocab-size 500", "not allowed with"),
        ("db info {corpus}", "is not a retro database"),
        ("db search {db} text -k 0", "k is 0"),
        ("train --out new/run", "--db is missing"),
        ("train --db absent --out new/run", "absent does not exist"),
        ("train --db {db} --out {corpus}", "already holds something else"),
        ("train --db {inputs}/lonely --out new/run", "no chunk has a neighbour"),
        (
            "plan --db {inputs}/lonely model.cross_attention_layers=[] model.suffix_head=true",
            "suffixes are looked up in other training documents",
        ),
        (f"{TRAIN} --db {{inputs}}/lonely", "--db is given twice"),
        (f"{TRAIN} db={{inputs}}/lonely", "--db or db= is given twice"),
        ("train out=a out=b db={db}", "--out or out= is given twice"),
        ("prepare {corpus} --out a --out=b", "--out is given twice"),
        ("db search {db} text -k 1 -k 2", "-k is given twice"),
        ("generate {run} --prompt a --prompt b", "--prompt is given twice"),
        ("eval {run} --db {db} --sweep --no-sweep", "are both given"),
        (f"{TRAIN} data.global_batch_size=100000000", "lower data.micro_batch_size"),
        (f"{TRAIN} model.hidden_size=1048576", "cannot fit"),
        ("quickstart {corpus} model.hidden_size=1048576", "cannot fit"),
        ("prepare {corpus} --out db --num-neighbors 0", "--num-neighbors is 0"),
        ("plan --db {inputs}/lonely", "no chunk has a neighbour"),
        (f"{TRAIN} --data absent", "absent does not exist"),
        (f"{TRAIN} --data {{inputs}}/empty", "there is no utf-8 text"),
        (f"{TRAIN} --text-field body", "describe a corpus"),
        (f"{TRAIN} small", "small is not an override"),
        (f"{TRAIN} model=huge", "no preset model/huge; use benchmark"),
        (f"{TRAIN} model.hiden_size=8", "did you mean model.hidden_size?"),
        (f"{TRAIN} trainer.max_step=8", "did you mean trainer.max_steps?"),
        (f"{TRAIN} optimiser.lr=1", "optimiser.lr"),
        (f"{TRAIN} +sed=1", "did you mean seed?"),
        (f"{TRAIN} optimizer.lr=fast", "optimizer.lr is 'fast'"),
        (f"{TRAIN} optimizer.lr=1,2", "optimizer.lr"),
        (f"{TRAIN} 'seed=[1'", "bad configuration"),
        (f"{TRAIN} compile=maybe", "compile is 'maybe'"),
        (f"{TRAIN} model.chunk_size=64", "comes from the database, which has 8"),
        (f"{TRAIN} data.sequence_length=30", "multiple of the database's chunk size"),
        (f"{TRAIN} trainer.max_steps=0", "trainer.max_steps is 0"),
        (f"{TRAIN} trainer.precision=7", "Precision '7' is invalid"),
        (f"{TRAIN} trainer.strategy=ddp", "trainer.strategy is set by retro"),
        (f"{TRAIN} trainer.val_check_interval=0", "trainer.val_check_interval is 0"),
        (f"{TRAIN} trainer.check_val_every_n_epoch=1", "trainer.val_check_interval=null"),
        (f"{TRAIN} trainer.max_time=1", "trainer.max_time is 1"),
        (f"{TRAIN} trainer.gradient_clip_val=-1", "trainer.gradient_clip_val is -1"),
        (f"{TRAIN} trainer.limit_train_batches=6", "use trainer.max_steps"),
        (f"{TRAIN} parallel.tensor=2", "parallel.tensor is 2"),
        (f"{TRAIN} parallel.tensor=8 trainer.devices=8", "at most model.num_heads"),
        (f"{TRAIN} parallel.pipeline=2", "parallel.pipeline is 2"),
        (f"{TRAIN} parallel.pipeline=4 trainer.devices=4", "at most model.num_layers (3)"),
        (f"{TRAIN} parallel.sequence=true", "unless parallel.tensor is above 1"),
        (f"{TRAIN} parallel.context=3 trainer.devices=3", "multiple of 48"),
        ("eval {run} --db {db} --devices 0", "--devices is 0"),
        ("eval {run} --db {db} --tensor-parallel 5", "the model's 4 heads"),
        ("eval {run} --db {db} --devices 3 --tensor-parallel 2", "divisor of the devices (3)"),
        ("plan --db {db} --out {corpus}", "already holds something else"),
        ("plan parallel.context=0", "parallel.context is 0"),
        (
            "plan parallel.tensor=2 parallel.pipeline=2 trainer.devices=6",
            "parallel.tensor times parallel.pipeline is 4",
        ),
        ("plan parallel.interleave=2", "1 without parallel.pipeline"),
        (f"{STAGES} parallel.interleave=2", "each stage needs one of the 3 layers"),
        (f"{STAGES} parallel.stage_layers=[1,1]", "add up to model.num_layers (3)"),
        (f"{STAGES} parallel.stage_layers=[3,0]", "2 numbers of at least 1"),
        (
            f"{STAGES} parallel.interleave=2 model.num_layers=4 data.global_batch_size=3",
            "a multiple of parallel.pipeline (2)",
        ),
        ("plan parallel.shard_weights=true trainer.accelerator=gpu trainer.precision=16", "bf16"),
        ("plan --gpu-memory 80e9", "--gpu-memory is 80000000000.0; give the GiB"),
        ("plan --gpu-memory 80 trainer.accelerator=cpu", "leave out trainer.accelerator=cpu"),
        ("plan --gpu-memory nan", "--gpu-memory is nan"),
        ("plan --gpu-memory 24 trainer.devices=3", "(3), or add parallel."),
        ("plan parallel.shard_weights=true optimizer.apex=true", "false under parallel.shard_w"),
        ("plan trainer.devices=3", "data-parallel ranks (3)"),
        ("plan parallel.pipeline=2 trainer.accelerator=gpu trainer.precision=16", "use bf16-mixed"),
        ("plan trainer.gradient_clip_algorithm=mean", "gradient_clip_algorithm"),
        ("plan parallel.tensor=3 parallel.sequence=true", "multiple of 3"),
        (
            "plan parallel.tensor=3 parallel.sequence=true data.sequence_length=192",
            "a neighbour's 128 tokens",
        ),
        ("plan trainer.devices=many", "trainer.devices is 'many'"),
        ("plan trainer.precision=7", "trainer.precision is '7'"),
        (f"{TRAIN} logger._target_=os.getcwd", "not a Lightning logger"),
        ("convert absent --out new/db --eos-id 0", "absent does not exist"),
        ("eval {run} --db {db} --sequence-length 12", "multiple of the chunk size, 8"),
        ("eval {run} --db {db} --stride 12", "multiple of the chunk size, 8"),
        ("eval {run} --db {db} --stride 40", "windows, 32"),
        ("eval {run} --db {db} --baseline absent", "absent does not exist"),
        ("eval {run}", "--db is missing"),
        (f"{TRAIN} model=retrofit", "give --init, a model"),
        (f"{TRAIN} 'model.cross_attention_layers=[]' optimizer.base_lr=0", "is all base"),
        ("eval absent --db {db}", "absent does not exist"),
        ("eval {db} --db {db}", "is not a retro model"),
        ("eval {run} --db {inputs}/other_tokens", "different tokenizers"),
        ("eval {run} --db {inputs}/other_chunks", "chunk size 8, and"),
        ("generate {run} --db {inputs}/other_tokens --prompt a", "different tokenizers"),
        ("generate {run} --prompt-file absent", "absent"),
        ("generate {run} --prompt a --temperature -1", "temperature is -1"),
        ("generate {run} --prompt a --max-new-tokens 99999999", "does not fit"),
        ("generate {run} --prompt a --top-p 2", "--top-p is 2"),
        ("generate {run} --prompt a --tensor-parallel 5", "the model's 4 heads"),
        ("generate {run} --db {db} --prompt a --document-prefix x", "no document's id starts with"),
        ("db search {db} text --document-prefix x", "no document's id starts with"),
        ("serve absent --port 0", "absent does not exist"),
        ("serve {run} --port 70000", "--port is 70000"),
        ("serve {run} --cache-tokens 8", "--cache-tokens is 8"),
        ("serve {run} --port 0 --cache-tokens 999999999999999", "does not fit in memory"),
        ("serve {run} --port 0 --db {inputs}/other_tokens", "different tokenizers"),
        ("quickstart absent", "absent does not exist"),
        ("quickstart {inputs}/empty", "there is no utf-8 text"),
        ("quickstart {corpus} trainer.max_step=8", "did you mean trainer.max_steps?"),
        ("quickstart {corpus} model.layers=8", "unknown option model.layers"),
        ("quickstart {corpus} minutes=1", "for minutes, use retro train"),
    ],
)
def test_a_mistake_is_named(places, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    before = [files_in(place) for place in places.values()]
    result = run_command(*shlex.split(command.format(**places)))
    result.assert_refused(message)
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())
    assert [files_in(place) for place in places.values()] == before


def test_compiling_without_a_compiler_is_refused(database, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    words = "--db", database.path, "--out", tmp_path / "run", "trainer.accelerator=cpu"
    run_command("train", *words, "compile=true").assert_refused("needs no-such-compiler")
    assert not list(tmp_path.iterdir())
