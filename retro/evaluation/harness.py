"""`RetroLM`, the model `retro` for lm-eval. Running this module runs lm-eval's command with it."""

import dataclasses
import inspect
import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import maybe_truncate

from retro.checkpoint.stored_model import StoredModel
from retro.errors import RetroError, require
from retro.evaluation.harness_options import (
    check_model_options,
    chosen_device,
    chosen_precision,
    log,
    positive_int,
    sampling_params,
)
from retro.evaluation.likelihood import TokenWindow, likelihoods
from retro.evaluation.scores import require_finite, sliding_windows
from retro.inference.engine import Engine
from retro.inference.sampler import SamplingParams
from retro.model.loading import load_for_inference
from retro.model.opening import ModelSource, open_model
from retro.progress import progress
from retro.retrieval.database import Database
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import aligned, restart_with_bos, with_bos
from retro.storage import StrPath
from retro.tokenizer import Tokenizer, load_tokenizer

_SHARED_TOKENS = 13  # a run this long is a quotation, and not a common phrase
_EXAMPLES = 5
_AUTOMATIC_BATCH_SIZE = 8
_SPARE_TOKENS = 64  # of the cache for each sequence, as blocks are not filled to their ends


@register_model("retro")
class RetroLM(TemplateLM):
    """A RETRO for lm-eval, which searches `db` for each complete chunk as generation does.

    Without a `db`, retrieval is off. Long texts are scored in windows of `max_length`, which
    advance by `stride`. `align` pads a question to end with a chunk, so that its answer reads
    neighbours from the first token on. The other arguments are those of lm-eval's own back ends.
    """

    def __init__(
        self,
        pretrained: ModelSource | None = None,
        db: Database | StrPath | None = None,
        max_length: int | None = None,
        stride: int | None = None,
        align: bool = True,
        precision: str | int | None = None,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str | None = None,
        *,
        revision: str | int = "main",
        dtype: str | torch.dtype | None = None,
        tokenizer: StrPath | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        **options: object,
    ) -> None:
        super().__init__()
        *named_arguments, _ = inspect.signature(RetroLM).parameters
        check_model_options(options, named_arguments)
        if pretrained is None:
            raise RetroError("pretrained is missing; give a model, as in pretrained=run")
        for name, flag in (("align", align), ("add_bos_token", add_bos_token)):
            require(flag in (True, False, None), f"{name} is {flag!r}; it must be True or False")
        if str(batch_size).startswith("auto"):
            batch_size = max_batch_size or _AUTOMATIC_BATCH_SIZE
        self.batch_size = positive_int("batch_size", batch_size)
        precision, torch_device = chosen_precision(precision, dtype), chosen_device(device)

        if revision != "main":
            is_name = isinstance(pretrained, str) and not os.path.exists(pretrained)
            require(is_name, f"revision is {revision!r}, which only a name on the Hub has; drop it")
            pretrained = f"{pretrained}@{revision}"
        stored = open_model(pretrained)
        self.db = db if isinstance(db, Database | None) else Database.open(db)
        self.tokenizer: Any = self._find_tokenizer(stored, tokenizer)
        self.align = align and self.db is not None
        self._window_unit = stored.config.chunk_size if self.db else 1
        self._set_windows(stored.config.trained_length, max_length, stride)
        self._own_text = _OwnTextHits(stored.config.chunk_size)
        self.model = load_for_inference(stored, precision, device=torch_device)
        self.model.tokenizer, self._device = self.tokenizer, self.model.device
        self._set_first_token(add_bos_token, prefix_token_id)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        """Build the model from the command line's `model_args` and its other options."""
        others = {name: x for name, x in (additional_config or {}).items() if x is not None}
        for name in sorted(others.keys() & arg_dict.keys()):
            require(
                str(others[name]) == str(arg_dict[name]),
                f"--model_args has {name}={arg_dict[name]}, and --{name} is {others[name]}; "
                f"give it as --{name} alone",
            )
        return cls(**arg_dict | others)

    def _find_tokenizer(self, stored: StoredModel, name: StrPath | None) -> Tokenizer:
        """Return the model's tokenizer, or else the one called `name`, or else the database's."""
        named = load_tokenizer(name) if name else None
        tokenizer = stored.tokenizer or named
        if self.db:
            require(stored.config.retrieves, "this model does not retrieve; leave db out")
            self.db.check_model(stored.config, tokenizer)
            tokenizer = tokenizer or self.db.tokenizer
        if tokenizer is None:
            raise RetroError("the model has no tokenizer; give tokenizer, or a db that has it")
        require(
            named is None or named.encodes_like(tokenizer),
            f"the tokenizer {name} is not the model's; leave tokenizer out",
        )
        return tokenizer

    def _set_windows(self, trained_length: int, max_length: int | None, stride: int | None) -> None:
        self.max_length = trained_length // self._window_unit * self._window_unit
        if max_length is not None:
            self.max_length = positive_int("max_length", max_length)
        self.stride = self.max_length
        if stride is not None:
            self.stride = positive_int("stride", stride)
        require(
            self.stride <= self.max_length
            and self.stride % self._window_unit == self.max_length % self._window_unit == 0,
            f"max_length is {self.max_length} and stride is {self.stride}; both must be multiples "
            f"of {self._window_unit}, and stride must not be the larger",
        )

    def _set_first_token(self, add_bos_token: bool | None, prefix_token_id: int | None) -> None:
        """Choose the token that comes before a text, and whether every window starts with it."""
        config = self.model.config
        require(
            prefix_token_id is None or prefix_token_id in range(config.vocab_size),
            f"prefix_token_id is {prefix_token_id!r}; it must be from 0 to {config.vocab_size - 1}",
        )
        self._prefix = config.bos_id if prefix_token_id is None else prefix_token_id
        require(
            not add_bos_token or self._prefix is not None,
            "add_bos_token is True, and the model has no such token; name one as prefix_token_id",
        )
        if add_bos_token is not None:
            bos_id = self._prefix if add_bos_token else None
            self.model.config = dataclasses.replace(config, bos_id=bos_id)

    def get_model_info(self) -> dict[str, Any]:
        """Return what lm-eval adds to the `config` of its results, once all requests have run."""
        info = {
            "model_num_parameters": sum(x.numel() for x in self.model.parameters()),
            "model_dtype": str(next(self.model.parameters()).dtype),
            "precision": self.model.precision,
            "max_length": self.max_length,
            "retrieval": self.db is not None,
        }
        if self.db:
            info |= self._own_text.to_dict()
        return info

    def chat_template(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RetroError("retro applies no chat template here; leave --apply_chat_template out")

    apply_chat_template = chat_template

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.fingerprint)

    @property
    def eot_token_id(self) -> int:
        return self.model.config.eos_id

    @property
    def prefix_token_id(self) -> int:
        if self._prefix is None:
            return self.eot_token_id
        return self._prefix

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokens: list[int] = self.tokenizer.encode_prompt(string)
        if add_special_tokens is False or tokens[:1] == [self.model.config.bos_id]:
            return tokens
        return with_bos(self.model.config, tokens)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        start, rest = super()._encode_pair(context, continuation)
        # A continuation that merged into the context's last token would get a probability of 1.
        return start, rest or self.tok_encode(continuation, add_special_tokens=False)

    def _aligned(self, context: list[int]) -> list[int]:
        context = context or [self.prefix_token_id]
        if self.align:
            return aligned(self.model.config, context)
        return context

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [(self._aligned(context), rest) for _, context, rest in requests]
        too_long = [pair for pair in pairs if sum(map(len, pair)) - 1 > self.max_length]
        if too_long:
            log.warning(
                "Truncating %d of %d requests from the left, as context and continuation "
                "exceed the model's max length (%d).",
                len(too_long),
                len(pairs),
                self.max_length,
            )
        results = self._score(pairs, disable_tqdm)
        for (key, *_), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """Return the log-probability of each whole text."""
        texts = (request.args[0] for request in requests)
        pairs = [(self._aligned([]), self.tok_encode(text, False)) for text in texts]
        results = [log_probability for log_probability, _ in self._score(pairs, disable_tqdm)]
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, result)
        return results

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Return each request's continuation, up to its stop strings."""
        params = [sampling_params(request.args[1]) for request in requests]
        prompts, longest = [], 0
        for request, sampling in zip(requests, params, strict=True):
            prompts.append(self._prompt(request.args[0], sampling))
            longest = max(longest, len(prompts[-1]) + sampling.max_new_tokens)
        cache_tokens = self.batch_size * (longest + self._window_unit + _SPARE_TOKENS)
        engine = Engine(self.model, self.db, self.batch_size, cache_tokens=cache_tokens)
        results, quoting = [], []
        starts = range(0, len(requests), self.batch_size)
        for start in progress("Generating", starts, unit="batch", disable=disable_tqdm):
            batch = slice(start, start + self.batch_size)
            completions = engine.generate(prompts[batch], params[batch], align=self.align)
            for number, completion in enumerate(completions, start):
                self.cache_hook.add_partial(
                    "generate_until", requests[number].args, completion.text
                )
                results.append(completion.text)
                quoting.append(self._quoting_documents(prompts[number], completion.sources))
        self._report_own_text(quoting)
        return results

    def _prompt(self, context: str, params: SamplingParams) -> list[int]:
        """Return as much of the context's end as leaves room for the answer."""
        answer, tokens = params.max_new_tokens, self.tok_encode(context)
        room = self.max_length - answer
        if self.align and (limit := self.model.config.max_length):  # which counts padding too
            room = min(room, (limit - answer) // self._window_unit * self._window_unit)
        require(
            room > 0,
            f"max_gen_toks is {answer}, which leaves no room for a prompt in a max_length of "
            f"{self.max_length}; lower the first, or raise the second",
        )
        kept, _ = maybe_truncate(tokens, answer, room + answer)
        return restart_with_bos(self.model.config, kept)

    def _score(
        self, pairs: Sequence[tuple[list[int], list[int]]], is_quiet: bool
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether greedy decoding would give it."""
        windows = [(n, x) for n, pair in enumerate(pairs) for x in self._windows(*pair)]
        windows.sort(key=lambda entry: -len(entry[1].tokens))
        log_probabilities, are_greedy = [0.0] * len(pairs), [True] * len(pairs)
        quoting: list[set[str]] = [set() for _ in pairs]
        starts = range(0, len(windows), self.batch_size)
        for start in progress("Scoring", starts, unit="batch", disable=is_quiet):
            numbers, batch = zip(*windows[start : start + self.batch_size], strict=True)
            results = likelihoods(self.model, self.db, batch)
            for number, window, found in zip(numbers, batch, results, strict=True):
                require_finite(found.log_probability / len(window.tokens), self.model, "the model")
                log_probabilities[number] += found.log_probability
                are_greedy[number] &= found.is_greedy
                quoting[number] |= self._quoting_documents(window.tokens, found.passages)
        self._report_own_text(quoting)
        return list(zip(log_probabilities, are_greedy, strict=True))

    def _windows(self, context: list[int], continuation: list[int]) -> list[TokenWindow]:
        """Cut a request into windows, which between them score each token of `continuation`."""
        tokens = context + continuation
        first, stop = len(context) - 1, len(tokens) - 1
        spans = sliding_windows(first, stop, self.max_length, self.stride, self._window_unit)
        windows = []
        for start, scored, end in spans:
            window = tokens[start : end + 1]
            if start > 0:
                window = restart_with_bos(self.model.config, window)
            windows.append(TokenWindow(window, scored - start))
        return windows

    def _quoting_documents(self, tokens: list[int], passages: list[list[Passage]]) -> set[str]:
        added = self.model.config.pad_id, self.prefix_token_id  # by us, and not by the task
        return self._own_text.quoting([x for x in tokens if x not in added], passages)

    def _report_own_text(self, quoting: list[set[str]]) -> None:
        self._own_text.add(quoting)
        if any(quoting):
            log.warning(self._own_text.warning())


class _OwnTextHits:
    """Counts the requests whose own text was retrieved, which is a sign of leakage."""

    def __init__(self, chunk_size: int) -> None:
        self.requests = self.hits = 0
        self._run_length = min(_SHARED_TOKENS, 2 * chunk_size)  # no passage is longer
        self._documents = Counter[str]()

    def quoting(self, tokens: list[int], found: Iterable[Sequence[Passage]]) -> set[str]:
        """Return the documents whose passages, `found` for each chunk, quote a request's `tokens`.

        A request that is shorter than the run must be quoted whole. Its first token is exempt, as
        that word would be another token after a space.
        """
        length = min(self._run_length, len(tokens) - 1)
        if length < self._run_length // 2:  # a few words stand anywhere
            return set()
        runs = _runs(tokens, length)
        passages = (passage for chunk in found for passage in chunk)
        return {x.document for x in passages if not runs.isdisjoint(_runs(x.token_ids, length))}

    def add(self, quoting: Sequence[set[str]]) -> None:
        """Count some requests, given the documents that quote each."""
        self.requests += len(quoting)
        self.hits += sum(map(bool, quoting))
        self._documents.update(name for documents in quoting for name in sorted(documents))

    def to_dict(self) -> dict[str, Any]:
        return {
            "own_text_hits": self.hits,
            "own_text_requests": self.requests,
            "own_text_documents": [name for name, _ in self._documents.most_common(_EXAMPLES)],
        }

    def warning(self) -> str:
        ((example, _),) = self._documents.most_common(1)
        return (
            f"Possible leakage: {self.hits:,} of {self.requests:,} requests retrieved the task's "
            f"own text from the database, such as from {example!r}. Exclude it when you prepare "
            "the database, or remove those documents."
        )


def _runs(tokens: list[int], length: int) -> set[tuple[int, ...]]:
    return {tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except RetroError as error:
        print("retro: error:", error, file=sys.stderr)
        sys.exit(2)
