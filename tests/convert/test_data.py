import itertools
import json
import shutil
import struct
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro import Database, RetroError
from retro.checkpoint.run_folder import read_metrics
from retro.convert.database import convert_data
from retro.convert.neighbor_maps import NeighborMap
from retro.convert.token_files import TokenFile
from retro.convert.vocabulary import Vocabulary
from retro.datasets.packed import PackedDataset
from tests.helpers import SMALL_RUN, documents, run_command, small_config
from tests.nemo_cases import EOS, FORMATS, PAD

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder


def recorded(name):
    return json.loads((FORMATS / f"{name}.json").read_text())


def pair(folder=FORMATS, source="retrieval_db", maps=("knn_map.idx",)):
    neighbors = ["--neighbors", *(folder / name for name in maps)] if maps else []
    return folder / source, "--train-data", folder / "train", *neighbors


def convert(tmp_path, *words):
    result = run_command("convert", *words, "--out", tmp_path / "db")
    assert result.status == 0, result.stderr
    return Database.open(tmp_path / "db")


def documents_in(store):
    lengths = enumerate(store.lengths)
    return [store.read(np.array([number, 0]), length).tolist() for number, length in lengths]


def splits_of(database):
    return [documents_in(database.tables.of_split(split).text) for split in ("train", "validation")]


def write_retrieval_set(prefix, texts, size, stride, is_database, pad_id=PAD):
    """Returns the chunks that NeMo's reader would."""
    tokens, sizes, pointers, firsts, starts = [], [], [], [], []
    for text in texts:
        sizes.append(size * (len(text) // size + 1))
        pointers.append(4 * len(tokens))
        firsts.append(len(starts))
        starts += range(len(tokens), len(tokens) + sizes[-1] - size + 1, stride)
        tokens += text + [pad_id] * (sizes[-1] - len(text) + size * is_database)
    header = struct.pack("<IIBQQQB", 1, stride, 4, len(texts), size, len(starts), is_database)
    addresses = np.array([*pointers, *firsts, *(4 * start for start in starts)], "<i8")
    index = b"MMIDRET\0\0" + header + np.array(sizes, "<i4").tobytes() + addresses.tobytes()
    prefix.with_suffix(".idx").write_bytes(index)
    np.array(tokens, "<i4").tofile(prefix.with_suffix(".bin"))
    return [tokens[start : start + size * (1 + is_database)] for start in starts]


def write_map(path, rows, first):
    header = struct.pack("<QQQQ", 1, rows.shape[1], len(rows), first)
    path.write_bytes(b"KNNRETM\0\0" + header + rows.astype("<i8").tobytes())
    return path


def write_megatron(prefix, texts, dtype=np.uint16):
    """With megatron-core's own writer. A text is a list of sentences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for sentences in texts:
        for sentence in sentences:
            builder.add_item(torch.tensor(sentence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.mark.parametrize("name", ["retrieval_db", "retrieval_db_strided", "train"])
def test_data_sets_read_back_as_in_nemo(name):
    file = TokenFile.open(FORMATS / name)
    numbers, chunks = np.arange(len(file.sizes)), np.arange(len(file.chunk_pointers))
    length = file.chunk_size * (1 + file.has_continuations)
    starts = file.chunk_pointers // file.tokens.itemsize
    assert recorded(name)["read_back"] == {
        "num_documents": len(numbers),
        "num_chunks": len(chunks),
        "sizes": file.sizes.tolist(),
        "pointers": file.pointers.tolist(),
        "chunk_id_start": file.chunks_at(numbers, 0 * numbers).tolist(),
        "chunk_address": file.chunk_pointers.tolist(),
        "documents": [file.document(number).tolist() for number in numbers],
        "chunks": [file.tokens[start : start + length].tolist() for start in starts],
        "chunk_to_document": file.places(chunks)[0].tolist(),
    }


@pytest.mark.parametrize("name", ["knn_map", "knn_map_shard"])
def test_maps_read_back_as_in_nemo(name):
    shard = NeighborMap.open(FORMATS / f"{name}.idx")
    assert recorded(name) == {
        "K": shard.rows.shape[1],
        "len": len(shard.rows),
        "chunk_start_id": shard.first,
        "chunk_end_id": shard.end,
        "knn_map": shard.rows.tolist(),
    }


@pytest.mark.parametrize("name", ["retrieval_db.idx", "retrieval_db_strided.bin", "train"])
def test_a_data_set_alone_becomes_a_database(name, tmp_path):
    expected = recorded(name.split(".")[0])["written_with"]["documents"]
    database = convert(tmp_path, FORMATS / name)
    assert splits_of(database) == [expected[:-1], expected[-1:]]
    assert (database.chunk_size, database.tokenizer.pad_id) == (4, PAD)
    (passage,) = database.search(" ".join(map(str, expected[1][:3])), k=1)
    assert (passage.document, passage.token_ids) == (f"{name.split('.')[0]}:1", expected[1])


def model_inputs(database, count):
    """Each chunk of both splits, with its neighbours, as a model is given them."""
    config = small_config(**database.model_settings(), num_neighbors=count)
    found = []
    for split in ("train", "validation"):
        sequences = PackedDataset(database.tables.of_split(split), database.chunk_size, config)
        if len(sequences):
            batch = sequences.read(np.arange(len(sequences)))
            found += zip(
                batch["input_ids"].tolist(), batch["neighbor_ids"][:, 0].tolist(), strict=True
            )
    return found


def nemos_inputs(text_chunks, source_chunks, rows):
    """Without the chunks that are all padding, which teach nothing."""
    padding = [PAD] * len(source_chunks[0])
    return [
        (chunk, [source_chunks[number] if number >= 0 else padding for number in row])
        for chunk, row in zip(text_chunks, rows, strict=True)
        if set(chunk) != {PAD}
    ]


@pytest.mark.parametrize("source", ["retrieval_db", "retrieval_db_strided"])
@pytest.mark.parametrize("maps", [["knn_map.idx"], ["knn_map_shard.idx", "knn_map.idx"]])
def test_the_map_gives_a_model_what_it_gave_nemos(source, maps, tmp_path):
    database = convert(tmp_path, *pair(source=source, maps=maps))
    chunks = (recorded(name)["read_back"]["chunks"] for name in ("train", source))
    assert model_inputs(database, 3) == nemos_inputs(*chunks, recorded("knn_map")["knn_map"])


texts = st.lists(st.lists(st.integers(0, EOS), max_size=13), min_size=1, max_size=5).filter(any)


@given(
    texts, texts, st.sampled_from([1, 2, 4]), st.sampled_from([2, 4]), st.integers(1, 12), st.data()
)
def test_any_pair_keeps_its_map(tmp_path_factory, source, text, stride, text_stride, width, data):
    folder = tmp_path_factory.mktemp("pair")
    source_chunks = write_retrieval_set(folder / "source", source, 4, stride, True)
    text_chunks = write_retrieval_set(folder / "text", text, 4, text_stride, False)
    rng = np.random.default_rng(width)
    rows = rng.integers(-1, len(source_chunks), (len(text_chunks), width))
    cuts = sorted({0, len(rows), *data.draw(st.lists(st.integers(0, len(rows)), max_size=3))})
    maps = [write_map(folder / f"{a}.map", rows[a:b], a) for a, b in itertools.pairwise(cuts)]
    database = convert_data(
        folder / "source", folder / "db", Vocabulary(), folder / "text", maps[::-1]
    )
    offsets = [x for t in text for x in range(0, len(t) // 4 * 4 + 1, text_stride)]
    whole = [n for n, offset in enumerate(offsets) if offset % 4 == 0]
    expected = nemos_inputs([text_chunks[n] for n in whole], source_chunks, rows[whole])
    assert model_inputs(database, width) == expected


def test_chunks_that_no_shard_covers_are_counted(tmp_path):
    result = run_command("convert", *pair(maps=["knn_map_shard.idx"]), "--out", tmp_path / "db")
    assert "2 chunks are in no map" in result.stderr
    chunks = (recorded(name)["read_back"]["chunks"] for name in ("train", "retrieval_db"))
    rows = [[-1] * 3] * 2 + recorded("knn_map_shard")["knn_map"]
    assert model_inputs(Database.open(tmp_path / "db"), 3) == nemos_inputs(*chunks, rows)


def test_without_a_map_neighbors_are_searched_in_the_source_alone(tmp_path):
    database = convert(tmp_path, *pair(maps=()), "--validation-fraction", 0)
    source = recorded("retrieval_db")["written_with"]["documents"]
    table, facts = database.tables.of_split("train"), database.info()
    assert documents_in(table.source) == source
    assert (facts["documents"], facts["train"]["documents"]) == (4, 3)
    assert table.places[-1, 0].tolist() == [2, 8]  # the only chunk with its token 36
    assert not database.search("10 41")


def test_a_model_trains_from_the_pair_and_a_converted_one_goes_on(tmp_path):
    db = convert(tmp_path, *pair(), "--eos-id", EOS, "--vocab-size", 64).path
    new, old, model = (tmp_path / name for name in ("new", "old", "model"))
    run_command("train", "--db", db, "--out", new, *SMALL_RUN, "trainer.max_steps=25")
    ids = "--pad-id", PAD, "--eos-id", EOS
    run_command("convert", FORMATS / "model_tp2.nemo", "--out", model, *ids)
    settings = [word for word in SMALL_RUN if not word.startswith("model.")]
    run_command(
        "train", "--db", db, "--out", old, "--init", model, *settings, "trainer.max_steps=25"
    )
    for run in (new, old):
        rows = read_metrics(run / "metrics.csv")
        assert rows[-1]["train_loss"] < rows[0]["train_loss"] - 1
    report = tmp_path / "report.html"
    scores = run_command("eval", old, "--db", db, "--json", "--report", report).json()
    assert (scores["tokens"], scores["retrieval"]["bits_per_byte"]) == (2, None)
    generated = run_command("generate", old, "--db", db, "--prompt", "54 13 33 20", "--json").json()
    assert generated["sources"][0][0]["text"] == " 54 13 33 20 55"
    run_command("generate", old, "--prompt", "words").assert_refused("--tokenizer")


def test_a_model_that_reads_more_than_the_map_gives_is_told_what_to_do(tmp_path):
    words = "--db", convert(tmp_path, *pair()).path, *SMALL_RUN, "model.num_neighbors=11"
    run_command("plan", *words).assert_refused("has only 10", "convert again")
    run_command("train", "--out", tmp_path / "run", *words).assert_refused("convert again")
    assert not (tmp_path / "run").exists()


def test_a_run_does_not_resume_on_another_map(tmp_path):
    whole = convert(tmp_path / "whole", *pair())
    assert (
        convert(tmp_path / "part", *pair(maps=["knn_map_shard.idx"])).fingerprint
        != whole.fingerprint
    )


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64, np.float32, np.float64])
def test_megatrons_sentences_are_joined_into_documents(dtype, tmp_path):
    high = 65535 if dtype == np.uint16 else 70000
    prefix = write_megatron(tmp_path / "v1.0_text", [[[1, 2], [3]], [], [[high, 0]], [[4]]], dtype)
    database = convert(tmp_path, prefix, "--chunk-size", 2)
    assert splits_of(database) == [[[1, 2, 3], [high, 0]], [[4]]]
    assert (database.chunk_size, database.tokenizer.vocab_size) == (2, high + 1)


def test_megatrons_tokens_with_their_tokenizer_equal_the_prepared_text(database, tmp_path):
    tokenizer = database.tokenizer
    encoded = [[[*tokenizer.encode(text), tokenizer.eos_id]] for _, text in documents()]
    options = "--tokenizer", database.path, "--chunk-size", 8
    converted = convert(tmp_path, write_megatron(tmp_path / "text", encoded), *options)
    assert converted.info()["tokens"] == database.info()["tokens"]
    query = documents()[3].text[:40]
    assert converted.search(query, 1)[0].text == database.search(query, 1)[0].text
    # Text is known for the database's own document, which it is then not given to copy from.
    table = converted.tables.for_documents(documents()[3:4], tmp_path / "joined")
    assert 3 not in table.places[..., 0]


def test_end_of_text_as_padding_leaves_each_document_its_own(tmp_path):
    write_retrieval_set(tmp_path / "x", [[1, EOS], [1, 2, 3, EOS]], 4, 4, True, pad_id=EOS)
    database = convert(tmp_path, tmp_path / "x", "--eos-id", EOS, "--validation-fraction", 0)
    assert splits_of(database)[0] == [[1, EOS], [1, 2, 3, EOS]]


def test_nemos_added_pad_token_leaves_the_tokenizer_as_it_is(database, tmp_path):
    shutil.copytree(database.path, tmp_path / "other")
    unpadded = database.tokenizer.with_ids(None, -1)
    unpadded.save(tmp_path / "other")
    write_retrieval_set(tmp_path / "x", [[5, 6], [7]], 4, 4, True, pad_id=unpadded.vocab_size)
    converted = convert(tmp_path, tmp_path / "x", "--tokenizer", tmp_path / "other")
    assert converted.tokenizer.fingerprint == unpadded.fingerprint
    assert splits_of(converted) == [[[5, 6]], [[7]]]


def assert_refused(tmp_path, words, *fragments):
    result = run_command("convert", *words, "--out", tmp_path / "new/db")
    result.assert_refused(*fragments)
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "new").exists()


def number(value):
    return struct.pack("<q", value)


@pytest.mark.parametrize(
    ("name", "offset", "new", "fragment"),
    [
        ("retrieval_db.idx", 0, b"X", "wrong magic number"),
        ("knn_map.idx", 0, b"X", "wrong magic number"),
        ("train.idx", 9, b"\2", "version 2"),
        ("train.idx", 17, b"\x09", "no known type"),
        ("train.idx", 18, number(2**60), "ends before"),
        ("train.idx", 26, number(0), "whole chunks"),
        ("train.idx", 34, number(5), "too few chunks"),
        ("train.idx", 43 + 12 + 16, number(2**63 - 2), "points past the end of train.bin"),
        ("train.idx", 43 + 12 + 8, number(2), "overlap"),
        ("train.idx", 143, number(4000), "points past"),
        ("train.idx", 100, None, "ends before"),
        ("train.idx", 0, None, "wrong magic number"),
        ("retrieval_db.bin", 90, None, "points past the end of retrieval_db.bin"),
        ("retrieval_db.bin", 0, None, "points past the end of retrieval_db.bin"),
        ("knn_map.idx", 41, number(8), "names chunk 8"),
        ("knn_map.idx", 33, number(1), "rows up to chunk 6"),
        ("knn_map.idx", 184, None, "ends before"),
    ],
)
def test_a_damaged_file_is_named(name, offset, new, fragment, tmp_path):
    folder = shutil.copytree(FORMATS, tmp_path / "files")
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(
        content[:offset] + (new + content[offset + len(new) :] if new else b"")
    )
    assert_refused(tmp_path, pair(folder), name, fragment)


@given(
    st.sampled_from(["retrieval_db.idx", "train.idx", "knn_map.idx"]),
    st.integers(0, 150),
    st.integers(0, 255),
)
def test_any_changed_byte_converts_or_is_refused(tmp_path_factory, name, offset, byte):
    folder = shutil.copytree(FORMATS, tmp_path_factory.mktemp("changed") / "files")
    content = bytearray((folder / name).read_bytes())
    content[offset] = byte
    (folder / name).write_bytes(content)
    result = run_command("convert", *pair(folder), "--out", folder / "db")
    assert (result.status, (folder / "db").exists()) in ((0, True), (2, False))


def test_options_that_do_not_fit_are_refused(tmp_path, database):
    source, text, knn = (FORMATS / name for name in ("retrieval_db", "train", "knn_map.idx"))
    other = write_map(tmp_path / "other.idx", np.zeros((2, 3)), 1)
    shutil.copy(FORMATS / "train.idx", tmp_path / "lone.idx")
    for words, fragment in (
        ((source, "--pad-id", 0), "padded with 63"),
        ((source, "--vocab-size", 50), "outside the vocabulary of 50"),
        ((source, "--vocab-size", 64, "--eos-id", 64), "--eos-id is 64"),
        ((source, "--vocab-size", 0), "--vocab-size is 0"),
        ((source, "--tokenizer", database.path), "the tokenizer pads with 0"),
        ((source, "--chunk-size", 8), "chunk sizes differ"),
        ((source, "--validation-fraction", 1), "--validation-fraction"),
        ((source, "--neighbors", knn), "--train-data"),
        ((text, "--train-data", source, "--neighbors", knn), "give the database as SOURCE"),
        ((*pair(), other), "different neighbours"),
        ((knn,), "is a neighbour map"),
        ((tmp_path / "lone",), "lone.bin does not exist"),
    ):
        assert_refused(tmp_path, words, fragment)
    with pytest.raises(RetroError, match="exists already"):
        convert_data(source, database.path, Vocabulary())
