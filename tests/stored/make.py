"""Write a sample of every stored format into a new folder, with what each should give.

Run it once for a release, from a checkout of that release: `PYTHONPATH=. python make.py FOLDER`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytorch_lightning as pl

from retro import Database, RetroConfig, RetroModel
from retro.cli.main import main
from retro.training import DataConfig, OptimizerConfig, RetroDataModule, RetroModule
from retro.training.metrics import read_metrics
from tests.helpers import ROOT, documents, packed_losses
from tests.hugging_face import save_with_tokenizer
from tests.retrieval.databases import contents, documents_read_by, prose
from tests.retrieval.test_dense import save_embedder

SMALL = "--chunk-size 8 --validation-fraction 0.2"
BRIEF = "trainer.max_steps=4 trainer.precision=32 trainer.log_every_n_steps=1"
# Most settings are left to the presets, which later releases are free to change.
NARROW = "model.hidden_size=16 model.num_layers=2 model.ffn_hidden_size=16 data.sequence_length=32"
RUNS = {
    "run": f"train --db db {NARROW} optimizer.warmup_steps=1 {BRIEF}",
    "split-run": f"train --db db {NARROW} optimizer.warmup_steps=1 {BRIEF} "
    "model.encoder_num_layers=1 parallel.tensor=2 parallel.pipeline=2",
    "text-run": f"train --db db --data text.jsonl {NARROW} optimizer.warmup_steps=1 {BRIEF}",
    "pairs-run": f"train --db db --data pairs.jsonl {NARROW} optimizer.warmup_steps=1 {BRIEF}",
    "retrofit-run": f"retrofit llama --db llama-db data.sequence_length=32 {BRIEF}",
}


def retro(command, ranks=1, status=0, entry=("-m", "retro")):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    words = [sys.executable, *(launcher if ranks > 1 else []), *entry, *command.split()]
    assert subprocess.run(words, check=False).returncode == status or ranks > 1


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def make_databases():
    texts = [{"id": x.id, "text": x.text[:200]} for x in documents(12)]
    write_records("corpus.jsonl", texts)
    write_records("excluded.jsonl", [{"text": prose(9)}])
    retro(f"prepare corpus.jsonl --out db --vocab-size 300 {SMALL}")
    save_with_tokenizer("llama", hidden_size=12, num_hidden_layers=2, intermediate_size=16)
    retro(f"prepare corpus.jsonl --out llama-db --tokenizer llama {SMALL}")
    save_embedder(Path("embedder"))
    hybrid = "--retriever hybrid --embedder embedder --faiss-index HNSW4"
    retro(f"prepare corpus.jsonl --out hybrid-db --tokenizer db {hybrid} {SMALL}")
    shutil.rmtree("embedder")
    retro(f"prepare corpus.jsonl --out edited-db --tokenizer db --exclude excluded.jsonl {SMALL}")
    edited = Database.open("edited-db")
    edited.add({"new.txt": prose(1, 20)})
    edited.add({"03.txt": prose(2, 20), "later.txt": prose(3, 20)})
    edited.remove("05.txt")
    nemo = ROOT / "tests/nemo/formats"
    retro(
        f"convert {nemo}/retrieval_db --train-data {nemo}/train --neighbors {nemo}/knn_map.idx "
        "--out converted-db"
    )
    recorded = {}
    for name in ("db", "llama-db", "hybrid-db", "edited-db"):
        database, query = Database.open(name), texts[2]["text"][:30]
        recorded[name] = {
            "query": query,
            "passages": [[x.document, x.text] for x in database.search(query, k=3)],
            "texts": contents(database),
            "read": {name: sorted(x) for name, x in documents_read_by(database).items()},
        }
    converted = Database.open("converted-db").table("train").places.tolist()
    return {"databases": recorded, "excluded": prose(9), "converted_places": converted}


def make_runs():
    """Each is stopped at step 2. What it should end with is taken from an unbroken twin."""
    write_records("text.jsonl", [{"text": x.text[:200]} for x in documents(16)[12:]])
    pairs = [{"prompt": x.text[:16], "completion": x.text[16:24]} for x in documents(8)]
    write_records("pairs.jsonl", pairs)
    recorded = {}
    for name, command in RUNS.items():
        ranks = 4 if "parallel" in command else 1
        retro(f"{command} --out {name}", ranks, 128 + signal.SIGTERM, entry=(__file__, "--stop"))
        retro(f"{command} --out twin", ranks)
        database = Database.open("llama-db" if "llama" in command else "db")
        recorded[name] = {
            "command": f"{command} --out {name}",
            "train_loss": [row["train_loss"] for row in read_metrics(Path("twin/metrics.csv"))],
            "losses": packed_losses(RetroModel.from_pretrained("twin"), database),
        }
        if name in ("run", "retrofit-run"):
            shutil.copytree("twin/model", name.replace("run", "model"))
        shutil.rmtree("twin")
    return {"runs": recorded}


def make_lightning_checkpoint():
    config = RetroConfig.from_dict(RetroModel.from_pretrained("model").config.to_dict())
    module = RetroModule(config, OptimizerConfig(warmup_steps=1))
    data = RetroDataModule("db", DataConfig(sequence_length=32, global_batch_size=4))

    def save(trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint("lightning.ckpt")

    options = {"logger": False, "enable_checkpointing": False}
    saver = pl.callbacks.LambdaCallback(on_train_batch_end=save)
    pl.Trainer(accelerator="cpu", max_steps=4, callbacks=[saver], **options).fit(module, data)
    return {"lightning_losses": packed_losses(module.model.eval(), Database.open("db"))}


def train_and_stop_at_step_2():
    end_batch = RetroModule.on_train_batch_end

    def end_batch_and_stop(self, *arguments):
        end_batch(self, *arguments)
        if self.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    RetroModule.on_train_batch_end = end_batch_and_stop
    sys.argv.remove("--stop")
    main()


if __name__ == "__main__":
    if "--stop" in sys.argv:
        train_and_stop_at_step_2()
    else:
        os.environ["PYTHONPATH"] = str(ROOT)
        Path(sys.argv[1]).mkdir()
        os.chdir(sys.argv[1])
        recorded = make_databases() | make_runs() | make_lightning_checkpoint()
        Path("recorded.json").write_text(json.dumps(recorded) + "\n")
