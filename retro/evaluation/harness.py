"""The model `retro` for lm-eval. Run as a module, this is lm-eval's command with it registered."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from retro.errors import RetroError, require
from retro.evaluation.windows import sliding_windows
from retro.inference.engine import Engine
from retro.inference.sampling import SamplingParams
from retro.model.loading import load_for_inference
from retro.model.sources import ModelSource
from retro.progress import progress
from retro.retrieval.database import Database
from retro.retrieval.prompts import aligned, begun, neighbor_ids, searched_passages
from retro.storage import StrPath

_AUTOMATIC_BATCH_SIZE = 8
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "repetition_penalty", "seed")


class _Piece(NamedTuple):
    request: int
    tokens: list[int]  # a window's inputs, and the last one's target
    scored: int  # the first position that counts


@register_model("retro")
class RetroLM(TemplateLM):
    """Searches `db` for each complete chunk, and reads the passages only after that chunk.

    Without a `db`, retrieval is off. Long texts are scored in windows of `max_length`, which
    advance by `stride`. `align` pads a question to end with a chunk, so that its answer reads
    neighbours from the first token on.
    """

    def __init__(
        self,
        pretrained: ModelSource,
        db: Database | StrPath | None = None,
        max_length: int | None = None,
        stride: int | None = None,
        align: bool = True,
        precision: str | int | None = None,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        if str(batch_size).startswith("auto"):
            batch_size = max_batch_size or _AUTOMATIC_BATCH_SIZE
        self.batch_size = _count("batch_size", batch_size)
        # lm-eval's command asks for a GPU unless it is told otherwise.
        place = torch.device(device) if device and torch.cuda.is_available() else None
        chosen = None if precision is None else str(precision)
        self.model = load_for_inference(pretrained, chosen, device=place)
        self._device, config = self.model.device, self.model.config
        self.db = db if isinstance(db, Database | None) else Database.open(db)
        if self.db:
            require(config.retrieves, "this model does not retrieve; leave db out")
            self.db.check_model(config, self.model.tokenizer)
        tokenizer = self.model.tokenizer or (self.db and self.db.tokenizer)
        require(tokenizer, "the model has no tokenizer; give a db that has it")
        self.tokenizer: Any = tokenizer
        self._unit = config.chunk_size if self.db else 1
        whole_units = config.sequence_length // self._unit * self._unit
        self.max_length = whole_units if max_length is None else _count("max_length", max_length)
        self.stride = self.max_length if stride is None else _count("stride", stride)
        self.align = align and self.db is not None
        require(
            self.stride <= self.max_length
            and self.stride % self._unit == self.max_length % self._unit == 0,
            f"max_length is {self.max_length} and stride is {self.stride}; both must be multiples "
            f"of {self._unit}, and stride must not be the larger",
        )

    @property
    def eot_token_id(self) -> int:
        return self.model.config.eos_id

    @property
    def prefix_token_id(self) -> int:
        start = self.model.config.bos_id
        return self.eot_token_id if start is None else start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(string)
        return tokens if add_special_tokens is False else begun(self.model.config, tokens)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        start, rest = super()._encode_pair(context, continuation)
        # One that has merged into its context's last token would otherwise be certain.
        return start, rest or self.tokenizer.encode(continuation)

    def _padded(self, context: list[int]) -> list[int]:
        context = context or [self.prefix_token_id]
        return aligned(self.model.config, context) if self.align else context

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [(self._padded(context), rest) for _, context, rest in requests]
        results = self._score(pairs, disable_tqdm)
        for (key, *_), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        pairs = [(self._padded([]), self.tokenizer.encode(x.args[0])) for x in requests]
        results = [total for total, _ in self._score(pairs, disable_tqdm)]
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, result)
        return results

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        params = [_sampling(request.args[1]) for request in requests]
        prompts = [self._prompt(x.args[0], own) for x, own in zip(requests, params, strict=True)]
        self.model.tokenizer = self.tokenizer
        room = self.batch_size * (self.max_length + 64)  # blocks are not filled to their ends
        engine, results = Engine(self.model, self.db, self.batch_size, cache_tokens=room), []
        starts = range(0, len(requests), self.batch_size)
        for start in progress("Generating", starts, unit="batch", disable=disable_tqdm):
            batch = slice(start, start + self.batch_size)
            completions = engine.generate(prompts[batch], params[batch], align=self.align)
            for request, completion in zip(requests[batch], completions, strict=True):
                self.cache_hook.add_partial("generate_until", request.args, completion.text)
                results.append(completion.text)
        return results

    def _prompt(self, context: str, params: SamplingParams) -> list[int]:
        """As much of its end as leaves room for the answer."""
        room = (self.max_length - params.max_new_tokens) // self._unit * self._unit
        require(
            room > 0,
            f"max_gen_toks is {params.max_new_tokens}, which leaves no room for a prompt in a "
            f"max_length of {self.max_length}; lower the first, or raise the second",
        )
        return self.tok_encode(context)[-room:]

    def _score(
        self, pairs: Sequence[tuple[list[int], list[int]]], is_quiet: bool
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        pieces, sizes = [], (self.max_length, self.stride, self._unit)
        for number, (context, continuation) in enumerate(pairs):
            tokens = context + continuation
            for start, scored, end in sliding_windows(len(context) - 1, len(tokens) - 1, *sizes):
                pieces.append(_Piece(number, tokens[start : end + 1], scored - start))
        pieces.sort(key=lambda piece: -len(piece.tokens))
        totals, are_greedy = [0.0] * len(pairs), [True] * len(pairs)
        starts = range(0, len(pieces), self.batch_size)
        for start in progress("Scoring", starts, unit="batch", disable=is_quiet):
            batch = pieces[start : start + self.batch_size]
            for piece, row in zip(batch, self._logits([x.tokens[:-1] for x in batch]), strict=True):
                logits = row[piece.scored : len(piece.tokens) - 1].float()
                targets = torch.tensor(piece.tokens[piece.scored + 1 :], device=logits.device)
                chosen = logits.log_softmax(-1).gather(1, targets[:, None])
                totals[piece.request] += chosen.double().sum().item()
                are_greedy[piece.request] &= torch.equal(logits.argmax(-1), targets)
        return list(zip(totals, are_greedy, strict=True))

    @torch.inference_mode()
    def _logits(self, rows: list[list[int]]) -> torch.Tensor:
        """[rows, n, vocabulary], where the first row is the longest."""
        config, length = self.model.config, len(rows[0])
        inputs = [np.array([row + [config.pad_id] * (length - len(row)) for row in rows])]
        if self.db and (count := length // config.chunk_size):
            chunks = inputs[0][:, : count * config.chunk_size].reshape(-1, config.chunk_size)
            found = neighbor_ids(config, searched_passages(config, self.db, chunks.tolist()))
            inputs.append(found.reshape(len(rows), count, *found.shape[1:]))
        return self.model(*map(torch.from_numpy, inputs)).logits


def _count(name: str, value: int | str) -> int:
    is_count = str(value).isdecimal() and int(value) > 0
    require(is_count, f"{name} is {value!r}; it must be a whole number above 0")
    return int(value)


def _sampling(options: dict[str, Any]) -> SamplingParams:
    options = dict(normalize_gen_kwargs(options))
    del options["do_sample"]  # the temperature is 0 without it
    limit, stop = options.pop("max_gen_toks"), tuple(filter(None, options.pop("until")))
    unknown = sorted(options.keys() - _SAMPLING_OPTIONS)
    require(not unknown, f"retro cannot generate with {unknown}; it takes {_SAMPLING_OPTIONS}")
    return SamplingParams(max_new_tokens=limit, stop=stop, **{"temperature": 0.0, **options})


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except RetroError as error:
        print("retro: error:", error, file=sys.stderr)
        sys.exit(2)
