import asyncio
import gc

from benchmarks.load import SMALL, cases, load
from retro import Engine
from retro.inference.request import Request
from retro.server.async_engine import Call
from tests.inference.engines import model_for
from tests.server.servers import serving, wait_for


def alive():
    gc.collect()
    return sum(type(x) in (Request, Call) for x in gc.get_objects())


def test_many_clients_on_a_small_cache_are_answered_in_full_or_refused(database):
    model = model_for(database, num_layers=1, cross_attention_layers=(0,), encoder_num_layers=0)
    known, before = cases(Engine(model, database, 1)), alive()
    with serving(model, database, **SMALL) as url:
        endings = asyncio.run(load(url, known, requests=1000, clients=64))
        metrics = wait_for(
            url, running=0, waiting=0, free_blocks=SMALL["cache_tokens"] // SMALL["block_size"]
        )
        assert alive() - before <= 2  # which the loops' variables may still name
    assert endings.keys() <= {"answered", "hung up", "429"}
    assert endings["answered"] > 500
    assert endings["hung up"] > 50
    assert metrics["retro_preemptions_total"] > 0
    assert metrics.get('retro_responses_total{status="429"}', 0) == endings["429"]
