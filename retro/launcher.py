"""Whether torchrun started this process."""

import os
from contextlib import suppress
from pathlib import Path


def is_torchrun_rank() -> bool:
    """A command that one of torchrun's ranks has started inherits its variables, and is no rank."""
    with suppress(OSError):
        if b"\0LOCAL_RANK=" in b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes():
            return False
    return "TORCHELASTIC_RUN_ID" in os.environ
