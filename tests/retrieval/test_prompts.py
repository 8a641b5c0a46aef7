from hypothesis import given
from hypothesis import strategies as st

from retro.retrieval.prompts import as_context, given_passages
from tests.helpers import small_config

CONFIG = small_config(num_neighbors=3)  # of 8 tokens each


def neighbors(contexts, prompt):
    passages = [as_context(n, ids, None) for n, ids in enumerate(contexts, start=1)]
    return given_passages(CONFIG, None, passages, prompt)


@given(st.lists(st.integers(0, 24), max_size=4))
def test_contexts_that_fit_are_read_whole_and_in_order(lengths):
    contexts = [[100 * number + x for x in range(length)] for number, length in enumerate(lengths)]
    passages = neighbors(contexts, [5])
    assert all(0 < len(passage.token_ids) <= 8 for passage in passages)
    if sum(-(-length // 8) for length in lengths) > 3:
        assert len(passages) == 3
        return
    for number, tokens in enumerate(contexts, start=1):
        own = (x.token_ids for x in passages if x.document == f"context {number}")
        assert [token for ids in own for token in ids] == tokens


@given(st.integers(0, 96))
def test_of_a_long_context_the_part_like_the_prompt_comes_first(start):
    wanted = list(range(start, start + 4))
    best, *_ = neighbors([[200] * 9, list(range(100))], [300, *wanted])
    assert best.document == "context 2"
    assert set(wanted) <= set(best.token_ids)
