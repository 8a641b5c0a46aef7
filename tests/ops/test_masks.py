import torch

from retro.ops import masks


def allowed_keys(mask):
    return [{key for key, is_seen in enumerate(row) if is_seen} for row in mask.tolist()]


def test_same_document_entry_by_entry():
    queries, keys = torch.tensor([[0, -1, 1]]), torch.tensor([[0, 1, -1, 1]])
    assert allowed_keys(masks.same_document(queries, keys)[0]) == [{0}, set(), {1, 3}]


def test_a_sliding_window_counts_only_the_documents_own_tokens():
    documents = torch.tensor([[0, 0, -1, 0, 0, 1]])
    expected = [{0}, {0, 1}, set(), {1, 3}, {3, 4}, {5}]
    assert allowed_keys(masks.document_mask(documents, window=2)[0]) == expected


def test_an_end_of_text_token_belongs_to_the_document_that_it_ends():
    documents = masks.document_ids(torch.tensor([[5, 6, 1, 7, 0, 1, 8, 9]]), pad_id=0, eos_id=1)
    assert documents.tolist() == [[0, 0, 0, 1, -1, 1, 2, 2]]
    expected = [{0}, {0, 1}, {0, 1, 2}, {3}, set(), {3, 5}, {6}, {6, 7}]
    assert allowed_keys(masks.document_mask(documents)[0]) == expected


def test_without_an_end_of_text_id_there_is_one_document():
    assert masks.document_ids(torch.tensor([[5, 1, 0, 6]]), 0, None).tolist() == [[0, 0, -1, 0]]
