"""Opening what users pass as text: paths, or records, tables and columns that are in memory.

pandas, NumPy, Arrow and `datasets` are recognised by their attributes, so none is imported here.
"""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict, get_args

from retro.config.database import DataKind
from retro.corpus.corpus import Corpus
from retro.corpus.documents import CITED_FIELDS, Document, LocatedDocument, documents_of_records
from retro.corpus.examples import KindFinder, read_examples
from retro.corpus.finding import require_exists
from retro.corpus.pairs import PAIRS, Pairs
from retro.corpus.questions import QUESTIONS, Questions
from retro.corpus.read_log import ReadLog
from retro.corpus.records import Fields, Record, Records, clean_text, decode_id, find_key
from retro.errors import RetroError, require
from retro.storage import StrPath

Documents = StrPath | Mapping[str, Any] | Iterable[Any]

_FORMS = "give paths, a dictionary from ids to texts, or records such as {'text': ...}"
_BATCH_ROWS = 1024
_SHOWN_CHARACTERS = 160


Examples = Pairs | Questions
Material = Iterable[Document] | Examples  # to train on or to score
_KINDS = {kind.name: kind for kind in (PAIRS, QUESTIONS)}


class ReadingOptions(TypedDict, total=False):
    """How to read a corpus."""

    text_field: str | None  # of records; by default "text"
    id_field: str | None  # by default "id" where there is one; "" numbers the records instead
    encoding: str  # of files; by default UTF-8
    skip_bad_records: bool


def open_corpus(given: Documents, may_be_empty: bool = False, **options: Any) -> Corpus:
    """Return the documents of `given`, which are read as they are iterated over.

    `options` are the fields of `Corpus`.
    """
    if isinstance(given, Corpus):
        return given
    options = {name: value for name, value in options.items() if value is not None}
    if fields := options.pop("metadata_fields", None):
        options["metadata_fields"] = _field_names(fields)
    if paths := paths_in(given):
        for path in paths:
            _require_path(path)
        return Corpus(paths, **options)

    items = _items(given, options.get("text_field") or "text")
    head = list(itertools.islice(items, 1))
    require(head or may_be_empty, f"the corpus has no text; {_FORMS}")
    items = itertools.chain(head, items)
    if head and _is_path(head[0]):  # as from a glob or a set, which have no fixed order
        return Corpus(tuple(sorted(map(_require_path, items), key=str)), **options)
    return _InMemoryCorpus((), head=head, items=items, **options)


def _field_names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    is_valid = all(isinstance(name, str) for name in names)
    require(is_valid, f"`metadata_fields` is {given!r}; give a list of the fields' names")
    return tuple(sorted(set(names) - {""}))


def open_material(
    given: Documents | None, data_kind: str | None = None, **options: Any
) -> Material | None:
    """Return the pairs or the questions that `given` holds, or else its documents.

    `data_kind` says which, for records that could be of several kinds.
    """
    require(
        data_kind in (None, *get_args(DataKind)),
        f"`data_kind` is {data_kind!r}; it must be one of {', '.join(get_args(DataKind))}",
    )
    if given is None:
        for name, value in {"data_kind": data_kind, **options}.items():
            require(
                value is None, f"`{name}` is one of the options that describe a corpus; give one"
            )
        return None
    # Records and pipes have no names. Theirs must not be those of a database's documents, or each
    # would be taken for the document with its number, and be kept from reading it.
    corpus = replace(open_corpus(given, **options), pipe_suffix="-data")
    if corpus.text_field or data_kind == "text":
        require(data_kind in (None, "text"), "`text_field` is for documents; leave it out")
        return corpus
    kinds = [_KINDS[data_kind]] if data_kind else list(_KINDS.values())
    finder = KindFinder(kinds, bool(data_kind), ReadLog(corpus.skip_bad_records))
    if isinstance(corpus, _InMemoryCorpus):
        examples = corpus.examples(finder)
    else:
        examples = read_examples(corpus, finder)
    if examples:
        return examples
    wanted = " or ".join(" and ".join(layout) for layout in kinds[0].layouts)
    require(not data_kind, f"`data` holds no {data_kind}; give files of records with {wanted}")
    finder.read_log.log(only="Read")  # what was left out is logged when the text is read
    return corpus


def paths_in(given: object) -> tuple[StrPath, ...]:
    """Return `given` as a tuple if it is a path or a list of paths, and otherwise ()."""
    if isinstance(given, str | os.PathLike):
        return (given,)
    if isinstance(given, list | tuple) and all(map(_is_path, given)):
        return tuple(given)
    return ()


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _require_path(item: Any) -> StrPath:
    """Return `item` if it is a path that exists. A string that does not may be meant as a text."""
    require(_is_path(item), f"a {type(item).__name__} is among the paths; {_FORMS}")
    try:
        require_exists(os.fspath(item))
    except RetroError:
        if isinstance(item, str) and any(map(str.isspace, item)):
            raise RetroError(
                f"{str(item[:_SHOWN_CHARACTERS])!r} does not exist; give a file or a folder, or in "
                "Python give texts as records such as {'text': ...}"
            ) from None
        raise
    return item


@dataclass(frozen=True, kw_only=True)
class _InMemoryCorpus(Corpus):
    """Records, or tuples of an id and a text.

    Like a pipe, they are read once and have no name. So a record without an id is called
    `records:N`, and `Database.add` sets `pipe_suffix` to keep each addition's ids apart.
    """

    head: list[Any]  # the first item, if there is one, which shows what kind they all are
    items: Iterator[Any]

    def __post_init__(self) -> None:
        if self.shares_options:
            return
        require(self.encoding == Corpus.encoding, "`encoding` is for files; leave it out")
        if self.head and not self._has_records:
            for option, value in (("text_field", self.text_field), ("id_field", self.id_field)):
                require(value is None, f"`{option}` is for files and records; leave it out")

    def __iter__(self) -> Iterator[Document]:
        read_log = ReadLog(self.skip_bad_records)
        if self._has_records:
            name, text_field = f"records{self.pipe_suffix}", self.text_field or "text"
            kept = (*CITED_FIELDS, *self.metadata_fields)
            documents = documents_of_records(
                self._records(), name, None, text_field, self.id_field, kept, read_log
            )
        else:
            documents = self._documents_of_tuples(read_log)
        count = yield from self._usable([documents], read_log)
        advice = ". ".join(read_log.lines()) or _FORMS
        require(count or not self.head, f"there is no text in the records; {advice}")
        read_log.log()

    def examples(self, finder: KindFinder) -> Examples | None:
        """Return the pairs or the questions, or None if the first record is neither."""
        kind = self._has_records and finder.of_record(self._fields(self.head[0]), "record 0")
        if not kind:
            return None
        require(self.id_field is None, f"`id_field` is for documents, and {kind.name} have no ids")
        return kind.of_records(self._records(), finder.read_log, "there are")

    @property
    def _has_records(self) -> bool:
        return bool(self.head) and isinstance(self.head[0], Mapping)

    def _records(self) -> Records:
        for number, item in enumerate(self.items):
            location = f"record {number}"
            if isinstance(item, Mapping):
                yield Record(location, number, self._fields(item))
            else:
                yield RetroError(f"{location} is a {type(item).__name__}; make it a dictionary")

    def _fields(self, record: Mapping[Any, Any]) -> Fields:
        """Return a record with plain Python values in the fields that may be read."""
        id_field = self.id_field or "id"
        wanted = (self.text_field or "text", id_field, *PAIRS.fields, *QUESTIONS.fields)
        wanted += (*CITED_FIELDS, *self.metadata_fields)
        fields = {str(key): value for key, value in record.items()}
        for key, value in fields.items():
            if isinstance(value, bytes) and find_key([key], id_field):
                fields[key] = decode_id(value, "utf-8")
            elif type(value) is not str and find_key([key], *wanted):
                fields[key] = _to_python(value)
        return fields

    def _documents_of_tuples(self, read_log: ReadLog) -> Iterator[LocatedDocument]:
        for number, item in enumerate(self.items):
            try:
                yield f"item {number}", _document_of_tuple(item)
            except RetroError as error:
                read_log.bad_record(error)

    def _repeated_id_error(self, document_id: str, earlier_file: int, location: str) -> RetroError:
        remedy = "make the ids unique"
        if self._has_records:
            remedy += ", or number records with `id_field=''`"
        return RetroError(
            f"two documents have the id {document_id!r}, the second in {location}; {remedy}"
        )


def _document_of_tuple(item: Any) -> Document:
    if isinstance(item, Document):
        return item
    match _to_python(item):
        case [str() | int() as name, str() as text]:
            document_id = str(name)
        case _:
            raise RetroError(f"an id and its text must both be strings; {_FORMS}")
    location = f"the document {document_id!r}"
    require(document_id and text.strip(), f"{location} has no id or no text; give it both")
    clean_text(document_id, f"the id {document_id!r}")
    return Document(document_id, str(clean_text(text, location)))


def _to_python(value: Any) -> Any:
    """Convert the scalars and arrays of NumPy, PyTorch, pandas and Arrow to Python's own."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "as_py"):
        value = value.as_py()
    if isinstance(value, list | tuple):
        return [_to_python(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_python(item) for key, item in value.items()}
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    return value


def _items(given: Any, text_field: str) -> Iterator[Any]:
    """Iterate over `given`. The rows of a table and the cells of a column become records."""
    kind = type(given).__name__
    if isinstance(given, Mapping):
        return _mapping_items(given, text_field)
    require(not hasattr(given, "readline"), f"a {kind} is an open file; give its path")
    if hasattr(given, "with_format"):  # a `datasets` object
        return iter(_unformatted(given))
    if hasattr(getattr(given, "source", None), "with_format"):  # a column of one
        return _column_items(_unformatted(given.source)[given.column_name], text_field)
    if hasattr(given, "to_batches"):  # an Arrow table
        batches = given.to_batches(_BATCH_ROWS)
        return itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    if hasattr(given, "schema") and hasattr(given, "to_pylist"):  # an Arrow record batch
        return iter(given.to_pylist())
    if hasattr(given, "iter_rows"):  # a Polars frame
        return given.iter_rows(named=True)
    if hasattr(given, "itertuples"):  # a pandas frame
        return _frame_rows(given)
    is_iterable = isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
    require(is_iterable and not isinstance(given, bytes), f"a {kind} holds no text; {_FORMS}")
    if hasattr(given, "dtype") or hasattr(given, "to_pylist") or hasattr(given, "column_name"):
        return _column_items(given, text_field)
    return (_named_tuple_as_record(item, text_field) for item in given)


def _mapping_items(given: Mapping[Any, Any], text_field: str) -> Iterator[Any]:
    """Iterate over a dictionary of splits, of columns, or of texts by their ids."""
    if not given:
        return iter(())
    if all(hasattr(value, "with_format") for value in given.values()):
        # Reading every split would put the test split into the database.
        require(len(given) == 1, f"choose one of the splits {list(given)}, as in data['train']")
        return iter(_unformatted(*given.values()))
    if all(map(_is_column, given.values())):  # as from dataset[:100]
        lengths = set(map(len, given.values()))
        require(len(lengths) == 1, f"the columns differ in length; {_FORMS}")
        return (dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True))
    field = find_key(map(str, given), text_field, "id", "completion", "question")
    require(
        field is None,
        f"the dictionary has the key {field!r}, so it looks like one record; put it in a list, or "
        "give its items() if its keys are ids",
    )
    return iter(given.items())


def _is_column(value: Any) -> bool:
    is_sequence = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
    return is_sequence and getattr(value, "ndim", 1) > 0


def _unformatted(dataset: Any) -> Any:
    """Return a view of a `datasets` object whose rows are dictionaries of Python's own values."""
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    if has_transform:  # which makes the rows that the user means
        return dataset
    return dataset.with_format(None)


def _frame_rows(frame: Any) -> Iterator[Fields]:
    """Iterate over a pandas frame. An index with a name, or of strings, counts as a column."""
    require(frame.columns.is_unique, "two columns of the frame have the same name; rename one")
    columns = list(frame.columns)
    index_name = _index_name(frame.index)
    has_index = index_name is not None and not find_key(map(str, columns), index_name)
    if has_index:
        columns.insert(0, index_name)
    rows = frame.itertuples(index=has_index, name=None)
    return (dict(zip(columns, row, strict=True)) for row in rows)


def _index_name(index: Any) -> str | None:
    """Return the field that a pandas index stands for, or None if it only numbers the rows."""
    if index.name is not None:
        return str(index.name)
    if index.inferred_type == "string":
        return "id"
    return None


def _column_items(column: Any, text_field: str) -> Iterator[Any]:
    """Iterate over an array, a pandas series or a `datasets` column. Its strings are texts."""
    if field_names := getattr(getattr(column, "dtype", None), "names", None):  # NumPy's records
        yield from (dict(zip(field_names, row.tolist(), strict=True)) for row in column)
        return
    index_name = None
    if hasattr(column, "iloc"):
        is_row = find_key(map(str, column.index), text_field)
        require(not is_row, "the series looks like one row of a frame; give the frame")
        index_name = _index_name(column.index)
    for number, value in enumerate(map(_to_python, column)):
        if isinstance(value, Mapping | list | os.PathLike):
            yield value
            continue
        if number == 0 and isinstance(value, str) and os.path.isfile(value):
            raise RetroError(
                f"the column starts with {value!r}, which names a file; give list(column) to read "
                "the files, or records such as {'text': ...} to keep the names as texts"
            )
        record = {text_field: value}
        if index_name:
            record[index_name] = column.index[number]
        yield record


def _named_tuple_as_record(item: Any, text_field: str) -> Any:
    """Turn a row from `itertuples` into a record, as its text may come before its id."""
    if find_key(getattr(item, "_fields", ()), text_field, "completion", "question"):
        return item._asdict()
    return item
