import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from retro.ops import chunks


def test_a_window_starts_at_the_last_token_of_its_chunk():
    positions = torch.arange(1, 11)[None]
    windows = chunks.to_windows(positions, 4, fill=-1)
    assert windows.tolist() == [[4, 5, 6, 7], [8, 9, 10, -1]]
    assert chunks.from_windows(windows, 10).tolist() == [[0, 0, 0, 4, 5, 6, 7, 8, 9, 10]]


def test_a_chunk_that_spans_documents_has_no_owner():
    documents = torch.tensor([[2, 2, 2, 2, 2, 3, -1, 3, 3, 3, -1, -1, -1, -1, -1]])
    assert chunks.chunk_owners(documents, 3).tolist() == [[2, -1, 3, 3, -1]]


def test_a_chunk_of_padding_belongs_to_the_document_after_it():
    documents = torch.tensor([[0, 0, 0, -1, -1, -1, -1, 1], [-1, -1, -1, 4, 5, 5, 5, 5]])
    assert chunks.chunk_owners(documents, 3).tolist() == [[0, 1], [4, -1]]


@given(st.lists(st.integers(-1, 2), min_size=3, max_size=12))
def test_owners_equal_a_direct_search_in_any_order_of_documents(documents):
    is_token = [
        [x for x in documents[i : i + 3] if x != -1] for i in range(0, len(documents) + 1, 3)
    ]
    expected = [
        -1 if len(set(own)) > 1 else [*own, *following, -1][0]
        for own, following in itertools.pairwise(is_token)
    ]
    assert chunks.chunk_owners(torch.tensor([documents]), 3).tolist() == [expected]


@given(st.integers(0, 10**6), st.floats(0.5, 1))
def test_match_lengths_equal_a_direct_count(seed, share_alike):
    torch.manual_seed(seed)
    tokens, neighbors = (
        (torch.rand(shape) > share_alike).long() for shape in [(1, 14), (1, 2, 12)]
    )
    documents = (torch.rand(1, 14) < 0.1).cumsum(-1).masked_fill(torch.rand(1, 14) < 0.05, -1)
    is_token = torch.rand(1, 2, 12) > 0.05
    recent = chunks.recent_tokens(tokens, documents)
    actual = chunks.match_lengths(recent, neighbors, is_token).view(14, 2, 12)
    for query, neighbor, token in itertools.product(range(14), range(2), range(12)):
        length = 0
        while (
            length < min(8, query + 1, token)
            and documents[0, query - length] == documents[0, query] != -1
            and is_token[0, neighbor, token - 1 - length]
            and neighbors[0, neighbor, token - 1 - length] == tokens[0, query - length]
        ):
            length += 1
        assert actual[query, neighbor, token] == length * is_token[0, neighbor, token]
