"""What ranks are forked from. Each would otherwise do all of this on first use."""

import importlib

from retro.process import importing
from tests.speed import speed_up

_MODULES = (
    "einops._torch_specific",
    "numpy.ma",
    "retro.cli.train",
    "retro.planning.plan",
    "retro.training.run",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.optim",
    "torch.export._trace",
)

with importing():
    import numba

    from tests.helpers import SMALL_RUN, run_command

    for name in _MODULES:
        importlib.import_module(name)
    speed_up()
    numba.njit(lambda: 0)()  # the first kernel sets up the compiler, which takes half a second
    run_command("train", "--cfg", "job", *SMALL_RUN)  # Hydra finds plugins and builds its parser
