"""What ranks are forked from. Each would otherwise do all of this on first use."""

import importlib

from retro.process import importing
from tests.speed import speed_up

_MODULES = (
    "numpy.ma",
    "retro.cli.train",
    "retro.training.run",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.optim",
    "torch.export._trace",
)

with importing():
    from tests.helpers import SMALL_RUN, run_command

    for name in _MODULES:
        importlib.import_module(name)
    speed_up()
    run_command("train", "--cfg", "job", *SMALL_RUN)  # Hydra finds plugins and builds its parser
