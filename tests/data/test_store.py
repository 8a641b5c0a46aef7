from types import SimpleNamespace

import numpy as np

from retro.data.corpus import Document
from retro.data.spool import spooled
from retro.data.store import Segment, TokenStore, write_segments
from tests.helpers import documents


def numbers_tokenizer(vocab_size):
    return SimpleNamespace(
        vocab_size=vocab_size,
        eos_id=1,
        fingerprint="numbers",
        encode=lambda text: [int(word) for word in text.split()],
    )


def store_of(folder, texts, vocab_size=100):
    tokenizer = numbers_tokenizer(vocab_size)
    named = [Document(f"d{number}", text) for number, text in enumerate(texts)]
    return TokenStore(write_segments(folder, named, tokenizer, segment_tokens=6), 3, tokenizer)


def test_a_continuation_never_runs_into_the_next_document(tmp_path):
    store = store_of(tmp_path, ["5 6 7 8", "9 9", "4"])
    assert len(store.segments) == 2
    assert store.read(store.places(np.arange(-1, 5)), 6).tolist() == [
        [-1, -1, -1, -1, -1, -1],
        [5, 6, 7, 8, 1, -1],
        [8, 1, -1, -1, -1, -1],
        [9, 9, 1, -1, -1, -1],
        [4, 1, -1, -1, -1, -1],
        [-1, -1, -1, -1, -1, -1],
    ]
    assert [store.document_id(number) for number in range(3)] == ["d0", "d1", "d2"]


def test_ids_above_65535_read_back(tmp_path):
    store = store_of(tmp_path, ["65535 65536 199999"], vocab_size=200_000)
    assert store.read(np.array([0, 0]), 3).tolist() == [65535, 65536, 199999]


def test_offsets_above_two_billion_read_back(tmp_path):
    store = store_of(tmp_path, ["2", "3", "4"])
    folder, size = store.segments[0].folder, 2**30 + 5
    # A sparse file: only its end is ever written.
    tokens = np.lib.format.open_memmap(folder / "big.npy", "w+", np.uint16, (2 * size + 2,))
    tokens[-3:] = [7, 8, 1]
    (folder / "big.npy").replace(folder / "tokens.npy")
    np.save(folder / "offsets.npy", np.array([0, size, 2 * size, 2 * size + 2]))
    big = TokenStore([Segment(folder)], 3, store.tokenizer)
    assert big.num_tokens == 2**31 + 12
    assert big.read(big.places(np.array(big.num_chunks - 1)), 3).tolist() == [8, 1, -1]
    assert big.read(np.array([1, size - 1], dtype=np.int32), 2).tolist() == [7, -1]


def test_the_split_ignores_order_and_keeps_copies_together(tmp_path):
    originals = documents()
    corpus = originals + [Document(f"copy-{name}", text) for name, text in originals]
    sides = []
    for ordered in (corpus, corpus[::-1]):
        with spooled(ordered, tmp_path) as spool:
            sides.append([{document.text for document in side} for side in spool.split(0.25)])
    train, validation = sides[0]
    assert sides[0] == sides[1]
    assert not train & validation
    assert len(validation) == round(0.25 * len(train | validation))
