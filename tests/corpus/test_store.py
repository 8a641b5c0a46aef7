from types import SimpleNamespace

import numpy as np

from retro.corpus.corpus import Document
from retro.store.segments import Segment, tokenized
from retro.store.spool import spooled
from retro.store.token_store import TokenStore


def numbers_tokenizer(vocab_size):
    return SimpleNamespace(
        vocab_size=vocab_size,
        eos_id=1,
        fingerprint="numbers",
        split_text=lambda text: [text],
        encode_lazily=lambda text: [int(word) for word in text.split()],
    )


def store_of(folder, texts, vocab_size=100, per_segment=2):
    tokenizer = numbers_tokenizer(vocab_size)
    named = [Document(f"d{number}", text) for number, text in enumerate(texts)]
    folders = [folder / str(start) for start in range(0, len(named), per_segment)]
    with spooled(named, folder) as spool:
        for path in folders:
            some = spool[int(path.name) :][:per_segment]
            Segment.write(path, tokenized(some, tokenizer, threads=2), tokenizer)
    return TokenStore([*map(Segment, folders)], 3, tokenizer)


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
    store = store_of(tmp_path, ["2", "3", "4"], per_segment=3)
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


def test_a_removed_document_keeps_its_number_and_has_no_chunks(tmp_path):
    whole = store_of(tmp_path, ["5 6 7 8", "9 9", "4"])
    store = whole.with_segments(whole.segments, removed=[1])
    assert store.places(np.arange(4)).tolist() == [[0, 0], [0, 3], [2, 0], [-1, -1]]
    assert store.read(np.array([1, 0]), 2).tolist() == [-1, -1]
    assert store.find_ids(["d2", "d1", "other"]).tolist() == [2, -1, -1]
