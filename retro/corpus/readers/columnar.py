"""Records in Parquet and Arrow files."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from retro.corpus import records
from retro.corpus.input_file import InputFile
from retro.corpus.records import (
    NoRecordsError,
    Record,
    Records,
    TooManyValuesError,
    UndecodableError,
    UnreadableError,
    find_key,
    require_fits,
)

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20  # without a buffer, a row group's whole column is read at once


def parquet_records(
    file: InputFile, names: Sequence[str], others: Sequence[str], id_field: str
) -> Records:
    """Yield the rows, if a column is one of `names`. Only the columns asked for are read."""
    with _opened(file, "Parquet") as stream:
        parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        columns = _columns(parquet.schema_arrow, file, names, [*others, id_field])
        yield from _records(_parquet_batches(parquet, columns, file), file, names, id_field)


def arrow_records(
    file: InputFile, names: Sequence[str], others: Sequence[str], id_field: str
) -> Records:
    """Yield the rows of an Arrow file, which is also called Feather, or of an Arrow stream."""
    with _opened(file, "Arrow") as stream:
        start = stream.read(6)
        stream.seek(0)
        if start.startswith(b"FEA1"):
            raise UnreadableError(f"{file} is in version 1 of Feather; save it as Parquet")
        if start == b"ARROW1":
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(stream)
        columns = _columns(reader.schema, file, names, [*others, id_field])
        yield from _records(_arrow_batches(batches, columns, file), file, names, id_field)


@contextmanager
def _opened(file: InputFile, kind: str) -> Iterator[IO[bytes]]:
    """Open the file for Arrow, and report Arrow's errors as damage."""
    with file.open_bytes(seekable=True) as stream:
        try:
            yield stream
        except (pyarrow.ArrowException, OSError, MemoryError) as error:  # a length may be damaged
            raise file.damaged(kind, error) from None


def _columns(
    schema: Any, file: InputFile, names: Sequence[str], others: Sequence[str]
) -> list[str]:
    """Return the columns to read. At least one of `names` must be among them."""
    if find_key(schema.names, *names) is None:
        raise NoRecordsError(str(file), names[0], schema.names, is_table=True)
    return [name for name in schema.names if find_key([name], *names, *others)]


def _parquet_batches(parquet: Any, columns: list[str], file: InputFile) -> Iterator[Any]:
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        # Before reading, only the mean size of a group's rows is known.
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema.partition(".")[0] in columns:
                size = chunk.total_uncompressed_size
                _require_small_rows(group.num_rows, size, chunk.num_values, file)
        yield from parquet.iter_batches(_BATCH_ROWS, [number], columns, use_threads=False)


def _arrow_batches(batches: Iterator[Any], columns: list[str], file: InputFile) -> Iterator[Any]:
    for stored in batches:
        batch = stored.select(columns)
        batch.validate(full=True)  # Arrow trusts a file's offsets, and crashes on damaged ones
        for column in batch.columns:
            values = len(getattr(column, "values", column))
            _require_small_rows(batch.num_rows, column.nbytes, values, file)
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS)


def _require_small_rows(rows: int, size: int, values: int, file: InputFile) -> None:
    """Refuse a column whose mean row is over a limit, given its total bytes and values."""
    require_fits(size // max(rows, 1), f"a row of {file}")
    if values // max(rows, 1) > records.MAX_VALUES:
        raise TooManyValuesError(f"a row of {file}")


def _records(
    batches: Iterator[Any], file: InputFile, names: Sequence[str], id_field: str
) -> Records:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    path = str(file)
    for position, row in enumerate(rows, start=1):
        location = f"{path}:{position}"
        try:
            for name, value in row.items():
                if isinstance(value, bytes):  # older writers store text so
                    is_id = find_key([name], id_field) and not find_key([name], *names)
                    if is_id:
                        row[name] = records.decode_id(value, file.encoding)
                    else:
                        row[name] = value.decode(file.encoding)
        except UnicodeError:
            yield UndecodableError(location, file.encoding)
        else:
            yield Record(location, position, row)
