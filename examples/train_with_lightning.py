"""Train a RETRO with a plain Lightning Trainer.

retro prepare my-documents --out db
python examples/train_with_lightning.py db --out model

In place of the data module, `fit` takes any DataLoader of dicts with `RetroModel.forward`'s
arguments. `RetroModule.load_from_checkpoint` opens the `.ckpt` files that a Trainer saves.
"""

import argparse

import pytorch_lightning as pl

from retro import Database, RetroConfig
from retro.training import (
    DataConfig,
    MegatronStrategy,
    OptimizerConfig,
    RetroDataModule,
    RetroModule,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("db")
parser.add_argument("--out", default="model")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--tensor", type=int, default=1, help="devices that share one copy")
arguments = parser.parse_args()

db = Database.open(arguments.db)
config = RetroConfig(
    **db.model_settings(),
    hidden_size=128,
    num_layers=3,
    cross_attention_layers=(1,),
    encoder_num_layers=1,
    match_bias=True,
    shifted_keys=True,
    copy_init=True,
)
module = RetroModule(config, OptimizerConfig(lr=3e-3))
trainer = pl.Trainer(
    strategy=MegatronStrategy(tensor=arguments.tensor),
    devices=arguments.devices,
    max_steps=arguments.steps,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(module, RetroDataModule(db, DataConfig(sequence_length=128, global_batch_size=8)))
module.model.save_pretrained(arguments.out)
