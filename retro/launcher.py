"""Whether torchrun started this process."""

import os
from contextlib import suppress
from pathlib import Path

# A container may set LOCAL_RANK for torchrun itself, but only torchrun sets the other two.
_OF_A_RANK = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "LOCAL_RANK")


def is_torchrun_rank() -> bool:
    """A command that one of torchrun's ranks has started inherits its variables, and is no rank."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    own = {os.fsencode(f"{name}={os.environ[name]}") for name in _OF_A_RANK if name in os.environ}
    with suppress(OSError):
        return not own <= set(Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0"))
    return True
