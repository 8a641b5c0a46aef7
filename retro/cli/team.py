"""The team that builds a database: torchrun's ranks, or else this process alone."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from retro.launcher import is_torchrun_rank
from retro.store.build_group import BuildGroup, count_cores

_PATIENCE = timedelta(days=30)  # one rank reads and merges alone, and a dead one is seen at once


@contextmanager
def launched_team() -> Iterator[BuildGroup]:
    if not is_torchrun_rank() or os.environ["WORLD_SIZE"] == "1":
        yield BuildGroup()
        return
    import torch
    import torch.distributed as dist

    def from_leader(value: Any) -> Any:
        values = [value]
        dist.broadcast_object_list(values)
        return values[0]

    threads = max(1, count_cores() // int(os.environ["LOCAL_WORLD_SIZE"]))
    torch.set_num_threads(threads)
    if gpus := torch.cuda.device_count():  # for the embedder
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("gloo", timeout=_PATIENCE)
    if dist.get_rank():
        logging.getLogger("retro").setLevel(logging.ERROR)
    yield BuildGroup(dist.get_rank(), dist.get_world_size(), threads, dist.barrier, from_leader)
    dist.destroy_process_group()
