"""The other RETROs as entrants, each with glibc's default allocator and with it tuned."""

from functools import partial

from bench import Bench
from results import Column, Figures, ratio
from rounds import Entrants, json_from

PEERS = ("nemo", "retro-pytorch")
TUNED_PEERS = tuple(f"{peer}, tuned allocator" for peer in PEERS)
SPEED_COLUMNS = [
    Column("Tokens/s", "speed"),
    ratio("To the faster peer", "speed", *PEERS),
    ratio("To it, tuned", "speed", *TUNED_PEERS),
]


def peer_entrants(bench: Bench, task: str, steps: int) -> Entrants:
    def measure(peer: str, tuned: bool) -> Figures:
        options = f"--dtype={bench.dtype}", f"--steps={steps}"
        result = json_from([*bench.peer_script("run.py"), peer, task, *options], tuned)
        return {"speed": result["tokens_per_second"], **result["memory"]}

    return {
        name: partial(measure, peer, name in TUNED_PEERS)
        for peer, tuned_name in zip(PEERS, TUNED_PEERS, strict=True)
        for name in (peer, tuned_name)
    }
