"""Writes small corpora, and reads them back."""

import io
import os
import sys
import threading
import tracemalloc

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from retro.corpus.corpus import Corpus

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(folder, files, **options):
    write(folder, files)
    return dict(Corpus((folder,), **options))


def read_named(folder, name, content, **options):
    write(folder, {name: content})
    return dict(Corpus((folder / name,), **options))


def document_of(folder, name, content, **options):
    write(folder, {name: content})
    (document,) = Corpus((folder / name,), **options)
    return document


def read_piped(content, **options):
    """As the shell's <(...) hands it over."""
    outlet, inlet = os.pipe()

    def fill():
        with open(inlet, "wb") as file:
            file.write(content)

    threading.Thread(target=fill, daemon=True).start()
    with open(outlet, "rb"):
        return [document.text for document in Corpus((f"/dev/fd/{outlet}",), **options)]


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=2)
    return file.getvalue()


def arrow(records, writer=pyarrow.ipc.new_stream):
    file, table = io.BytesIO(), pyarrow.Table.from_pylist(records)
    with writer(file, table.schema) as opened:
        opened.write_table(table, max_chunksize=2)
    return file.getvalue()


def zstd_compress(content):
    return zstd.compress(content)


def cost_of(action):
    """The calls that `action` makes, and the most bytes that it holds."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        action()
        return calls, tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def read_log_of(monkeypatch):
    """The lines that reading logs from now on."""
    lines = []
    monkeypatch.setattr("retro.corpus.read_log.log.warning", lambda _, line: lines.append(line))
    return lines
