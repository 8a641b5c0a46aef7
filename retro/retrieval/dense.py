"""Search by embeddings. faiss proposes candidates, and the stored vectors score them exactly."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retro.data.arrays import ABSENT, Array, batches, map_array, numbers_in
from retro.data.store import TokenStore
from retro.errors import import_extra
from retro.retrieval.kernels import Hidden, Ranking, offer
from retro.retrieval.postings import require_built_for
from retro.storage import Format

faiss = import_extra("faiss", "dense")

DENSE_FORMAT = Format("dense index", "index.json", 1, made_by="retro prepare")
VECTORS, PROPOSER = "vectors.npy", "index.faiss"
_SECOND_TRY = 8  # times as many candidates, where too many were hidden or copies
_VECTORS_AT_ONCE = 1 << 12
_DISTANCE_POWERS = {"euclidean": 2, "manhattan": 1}


class Vectors:
    """A part's stored embeddings."""

    def __init__(self, folder: Path, store: TokenStore) -> None:
        manifest = DENSE_FORMAT.read(folder)
        with DENSE_FORMAT.reading(folder, RuntimeError):
            require_built_for(store, folder, manifest["chunk_size"], manifest["segments"])
            self.rows = map_array(folder / VECTORS)
            self.similarity: str = manifest["similarity"]
            self.facts = {key: manifest[key] for key in ("faiss_index", "recall_at_10")}
            self.effort: int = manifest["effort"]
            self.proposer = None
            if self.effort:
                self.proposer = faiss.read_index(str(folder / PROPOSER), faiss.IO_FLAG_MMAP_IFC)
                set_effort(self.proposer, self.effort)


def set_effort(proposer: Any, effort: int) -> None:
    for name, value in {"efSearch": effort, "nprobe": effort // 4}.items():
        with suppress(RuntimeError):  # this kind of index has no such setting
            faiss.ParameterSpace().set_index_parameter(proposer, name, value)


class DenseSearch:
    """Ranks one part's chunks, which are numbered from `first`, for vectors [q, width]."""

    def __init__(self, rows: Array, similarity: str, passages: Array, first: int) -> None:
        self.rows, self.similarity, self.passages, self.first = rows, similarity, passages, first

    def rank(self, queries: Array, k: int, hidden: Hidden, proposer: Any, effort: int) -> Ranking:
        """A query that is left short asks for more candidates, and at last reads every vector."""
        ranking, short = Ranking.empty(len(queries), k), np.arange(len(queries))
        count = max(effort, 2 * k)
        for width in (count, _SECOND_TRY * count, None) if proposer else (None,):
            found = Ranking.empty(len(short), k)
            if width:
                self._rescore(found, queries[short], hidden.rows(short), proposer, width)
            else:
                self._scan(found, queries[short], hidden.rows(short))
            for whole, some in zip(ranking, found, strict=True):
                whole[short] = some
            if not len(short := short[found.chunks[:, -1] == ABSENT]):
                break
        return ranking

    def _rescore(
        self, ranking: Ranking, queries: Array, hidden: Hidden, proposer: Any, width: int
    ) -> None:
        _, proposed = proposer.search(queries.astype(np.float32), width)
        for rows in batches(len(queries), _VECTORS_AT_ONCE // width):
            local = proposed[rows]  # where faiss has too few, it says -1
            scores = self._scores(queries[rows, None], self.rows[local])[:, 0]
            chunks = np.where(local < 0, ABSENT, local + self.first)
            candidates = Ranking(chunks, scores, self.passages[local].astype(np.int64))
            offer(Ranking(*(x[rows] for x in ranking)), candidates, hidden.rows(rows))

    def _scan(self, ranking: Ranking, queries: Array, hidden: Hidden) -> None:
        for rows in batches(len(self.rows), _VECTORS_AT_ONCE):
            chunks = numbers_in(rows) + self.first
            before, through = hidden.for_all.searchsorted(chunks[[0, -1]], side="right")
            if before == through and before % 2:  # all of them are hidden
                continue
            scores = self._scores(queries, self.rows[rows])
            passages = self.passages[rows].astype(np.int64)
            each = (np.broadcast_to(x, scores.shape) for x in (chunks, passages))
            offer(ranking, Ranking(next(each), scores, next(each)), hidden)

    def _scores(self, queries: Array, vectors: Array) -> Array:
        """[..., q, v], from [..., q, width] and [..., v, width]"""
        left, right = (torch.from_numpy(x.copy()).float() for x in (queries, vectors))
        power = _DISTANCE_POWERS.get(self.similarity)
        return (-torch.cdist(left, right, power) if power else left @ right.mT).numpy()
