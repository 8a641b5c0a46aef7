"""Which reader of records a file calls for."""

from collections.abc import Sequence

from retro.data.json_records import JSON_LINES, json_records
from retro.data.records import Records
from retro.data.source import Source
from retro.data.summary import Summary
from retro.data.tables import TABLES, table_records

JSON = (".json", *JSON_LINES)
PARQUET = ".parquet"


def format_of(source: Source, may_be_table: bool = False) -> str | None:
    """The suffix for its kind of records, or None for a document. Without one, its start tells."""
    if source.suffix in (*JSON, *TABLES, PARQUET):
        return source.suffix
    if source.suffix or not (source.is_named or source.is_compressed):
        return None
    with source.open_bytes() as file:
        if file.read(5) == b"PAR1\x15":
            return PARQUET
    if source.sample().lstrip().startswith(("{", "[")):
        return ".json"
    return ".csv" if may_be_table and source.is_named else None


def records_of(
    source: Source, kind: str, names: Sequence[str], others: Sequence[str], summary: Summary
) -> Records:
    """Records are known by one of the fields `names`. Any but those and `others` may be missing."""
    if kind == PARQUET:
        from retro.data.parquet import parquet_records  # Arrow is slow to import

        return parquet_records(source, names, others)
    if kind in TABLES:
        return table_records(source, names, summary)
    return json_records(source, names)
