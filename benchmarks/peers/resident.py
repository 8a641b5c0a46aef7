"""Peak resident memory, measured in one way for our process and for a peer's."""

import re
from pathlib import Path


def peak_mib() -> float:
    """Not from `getrusage`, whose peak starts at that of the parent process."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def memory_since(imports: float) -> dict[str, float]:
    """`imports` is what `peak_mib` gave once the code was loaded."""
    peak = peak_mib()
    return {"whole": peak, "above_imports": peak - imports}
