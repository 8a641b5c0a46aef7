"""What users pass as text: paths, a dictionary of texts, records or a `datasets` object."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from retro.corpus.corpus import Corpus
from retro.corpus.documents import Document, document_of_record
from retro.corpus.pairs import Pair, is_pair, pairs_of_records, read_pairs
from retro.corpus.read_log import ReadLog
from retro.corpus.records import Record, clean_text
from retro.errors import RetroError, require, require_known
from retro.storage import StrPath

Documents = StrPath | Mapping[str, Any] | Iterable[Any]
Material = Iterable[Document] | list[Pair]  # to train on or to score; only pairs come as a list

_FORMS = "give paths, a dictionary from ids to texts, or records such as {'text': ...}"


class ReadingOptions(TypedDict, total=False):
    text_field: str | None  # of records; by default "text"
    id_field: str | None  # by default "id" where there is one; "" numbers the records instead
    encoding: str  # of files; by default UTF-8
    skip_bad_records: bool


def paths_in(given: object) -> tuple[StrPath, ...]:
    """Return the paths that `given` consists of, or none if it holds the text itself."""
    if isinstance(given, str | os.PathLike):
        return (given,)
    if isinstance(given, list | tuple) and all(isinstance(x, str | os.PathLike) for x in given):
        return tuple(given)
    return ()


def open_corpus(given: Documents, may_be_empty: bool = False, **options: Any) -> Iterable[Document]:
    """Return the documents of `given`. `options` are those of `Corpus`."""
    require_known(options, [*ReadingOptions.__optional_keys__, "id_prefix", "shares_options"])
    if isinstance(given, Corpus):
        return given
    if paths := paths_in(given):
        return Corpus(paths, **options)
    items = _items(given)
    first = list(itertools.islice(items, 1))
    require(first or may_be_empty, f"the corpus has no text; {_FORMS}")
    if first and isinstance(first[0], os.PathLike):  # as from Path.glob, in no fixed order
        return open_corpus(sorted([*first, *items], key=str), **options)
    encoding = options.pop("encoding", None)
    require(not encoding or options.get("shares_options"), "`encoding` is for files; leave it out")
    return InMemoryCorpus(first, items, **options)


def open_material(given: Documents | None, **options: Any) -> Material | None:
    """Return the prompts with completions that `given` holds, or else its documents."""
    if given is None:
        require_known(options, ReadingOptions.__optional_keys__)
        for name in options:
            raise RetroError(f"`{name}` is one of the options that describe a corpus; give one")
        return None
    corpus = open_corpus(given, **options)
    pairs = read_pairs(corpus) if isinstance(corpus, Corpus) else None
    if isinstance(corpus, InMemoryCorpus):
        pairs = corpus.pairs()
    return pairs or corpus


@dataclass(frozen=True)
class InMemoryCorpus:
    """Records, or pairs of an id and a text, which are checked as they are read, once."""

    first: list[Any]  # the first item, if there is one, which says what kind all of them are
    rest: Iterator[Any]
    text_field: str | None = None
    id_field: str | None = None
    skip_bad_records: bool = False
    id_prefix: str = ""
    shares_options: bool = False  # with another corpus, so that they need not apply to this one

    def __iter__(self) -> Iterator[Document]:
        read_log, ids = ReadLog(self.skip_bad_records), set()
        documents = self._of_records(read_log) if self._has_records else self._of_ids_and_texts()
        for document in documents:
            if document.id not in ids:
                ids.add(document.id)
                yield document
            elif self.skip_bad_records:
                read_log.left_out("repeating an id", document.id)
            else:
                remedy = ", or number records with `id_field=''`" if self._has_records else ""
                raise RetroError(
                    f"two documents have the id {document.id!r}; make the ids unique{remedy}"
                )
        require(ids or not self.first, f"there is no text in the records; {_FORMS}")
        read_log.log()

    def pairs(self) -> list[Pair] | None:
        """Return the prompts with completions, or None if the first record is not one."""
        if self.text_field or not (self._has_records and is_pair(_fields(self.first[0]))):
            return None
        require(self.id_field is None, "`id_field` is for documents, and pairs have no ids")
        read_log = ReadLog(self.skip_bad_records)
        pairs = pairs_of_records(self._records(), read_log)
        require(pairs, f"there are no usable pairs; {'. '.join(read_log.lines())}")
        read_log.log()
        return pairs

    @property
    def _has_records(self) -> bool:
        return bool(self.first) and isinstance(self.first[0], Mapping)

    def _records(self) -> Iterator[Record | RetroError]:
        for number, item in enumerate(itertools.chain(self.first, self.rest)):
            if isinstance(item, Mapping):
                yield Record(f"record {number}", number, _fields(item))
            else:
                yield RetroError(
                    f"record {number} is a {type(item).__name__}; make it a dictionary"
                )

    def _of_records(self, read_log: ReadLog) -> Iterator[Document]:
        for record in self._records():
            try:
                if isinstance(record, RetroError):
                    raise record
                name, text = document_of_record(record, self.text_field or "text", self.id_field)
            except RetroError as error:
                read_log.bad_record(error)
                continue
            if text.strip():
                yield Document(
                    self.id_prefix + (name or str(record.number)), text, has_own_id=bool(name)
                )
            else:
                read_log.left_out("empty", record.location)

    def _of_ids_and_texts(self) -> Iterator[Document]:
        for name in ("text_field", "id_field"):
            require(
                getattr(self, name) is None or self.shares_options,
                f"`{name}` is for files and records; leave it out",
            )
        for item in itertools.chain(self.first, self.rest):
            if isinstance(item, Document):
                yield item
                continue
            is_pair_of_strings = isinstance(item, tuple | list) and len(item) == 2
            require(
                is_pair_of_strings and all(isinstance(x, str) for x in item),
                f"an id and its text must both be strings; {_FORMS}",
            )
            name, text = item
            location = f"the document {name!r}"
            require(name and text.strip(), f"{location} has no id or no text; give it both")
            clean_text(name, f"the id {name!r}")
            yield Document(self.id_prefix + name, str(clean_text(text, location)))


def _items(given: Any) -> Iterator[Any]:
    """Iterate over the rows of any kind of table, or over the items of anything else."""
    if hasattr(given, "to_pylist"):  # Arrow's table
        return iter(given.to_pylist())
    if hasattr(given, "to_dicts"):  # Polars' data frame
        return iter(given.to_dicts())
    if hasattr(given, "itertuples"):  # pandas' data frame
        return iter(given.to_dict("records"))
    if not isinstance(given, Mapping):
        require(isinstance(given, Iterable), f"a {type(given).__name__} holds no text; {_FORMS}")
        return iter(given)
    values = list(given.values())
    if values and all(hasattr(x, "column_names") for x in values):  # the splits of a data set
        # Reading all of them would put the test split into the database.
        require(len(values) == 1, f"choose one of the splits {list(given)}, as in data['train']")
        return iter(values[0])
    if values and all(isinstance(x, list) for x in values):  # columns, as from dataset[:100]
        require(len(set(map(len, values))) == 1, f"the columns differ in length; {_FORMS}")
        return (dict(zip(given, row, strict=True)) for row in zip(*values, strict=True))
    return iter(given.items())


def _fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in record.items()}
