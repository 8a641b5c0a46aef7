"""Records in Parquet files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow
import pyarrow.parquet

from retro.data.records import (
    Fields,
    NoRecordsError,
    Record,
    Records,
    TooLargeError,
    UndecodableError,
    is_too_large,
    key_of,
)
from retro.data.source import Source

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20  # without a buffer, a row group's whole column is read at once


def parquet_records(source: Source, names: Sequence[str], others: Sequence[str]) -> Records:
    """The rows, if a column is one of `names`. Only those columns and `others` are read."""
    with source.open_bytes(seekable=True) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            present = file.schema_arrow.names
            if key_of(present, *names) is None:
                raise NoRecordsError(str(source), names[0], present, is_table=True)
            columns = [name for name in present if key_of([name], *names, *others)]
            yield from _records(file, columns, source)
        except (pyarrow.ArrowException, OSError) as error:
            raise source.damaged("Parquet", error) from None


def _records(file: Any, columns: list[str], source: Source) -> Records:
    positions, path = itertools.count(1), str(source)
    for group in range(file.num_row_groups):
        _require_small_rows(file.metadata.row_group(group), columns, f"a row of {path}")
        for row in _rows(file, group, columns):
            position = next(positions)
            place = f"{path}:{position}"
            try:
                fields = {name: _decoded(value, source.encoding) for name, value in row.items()}
            except UnicodeError:
                yield UndecodableError(place, source.encoding)
            else:
                yield Record(place, position, fields)


def _rows(file: Any, group: int, columns: list[str]) -> Iterator[Fields]:
    for batch in file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
        yield from batch.to_pylist()


def _require_small_rows(group: Any, columns: list[str], place: str) -> None:
    """A page is decompressed whole, so only the group's mean is known before reading."""
    for chunk in map(group.column, range(group.num_columns)):
        is_read = chunk.path_in_schema.partition(".")[0] in columns
        if is_read and is_too_large(chunk.total_uncompressed_size // max(group.num_rows, 1)):
            raise TooLargeError(place)


def _decoded(value: Any, encoding: str) -> Any:
    """Older writers store text as bytes."""
    return value.decode(encoding) if isinstance(value, bytes) else value
