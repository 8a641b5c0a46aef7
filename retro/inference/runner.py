"""Running one step of generation on the model, in this process.

The scheduler has chosen the requests, allocated their blocks and searched for their neighbours. The
runner decodes, then computes the prompts, and then draws the next tokens of both together.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from retro.config.serving import EngineConfig
from retro.errors import require
from retro.inference.decoding import DecodingPass
from retro.inference.prefill import Prefilled, PrefillPass
from retro.inference.sampler import Draws, Logprob, Sampler, score_tokens
from retro.inference.scheduled import ScheduledRequest, ScheduledStep, StepOutput
from retro.inference.sizes import allocate_cache, choose_sizes
from retro.inference.step_batch import StepBatch
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel

_SCORED_AT_ONCE = 256  # prompt positions whose logits exist together


class ModelRunner:
    """A model and its paged cache. Under tensor parallelism each rank has one, for its shard."""

    def __init__(self, model: RetroModel, engine_config: EngineConfig) -> None:
        model.require_whole_layers()
        require(model.groups.sequence.size == 1, NEEDS_WHOLE_MODEL)
        self.model = model
        self.sizes = sizes = choose_sizes(model, engine_config)
        self.cache = allocate_cache(model, sizes)
        self.batch = StepBatch(model.config, self.cache, sizes.max_batch_size)
        self.decoding = DecodingPass(model, self.cache, self.batch)
        self._prefill = PrefillPass(model, self.cache, self.batch)
        self._sampler = Sampler(sizes.max_batch_size)

    @torch.inference_mode()
    def execute_model(
        self, step: ScheduledStep, meanwhile: Callable[[], None] = lambda: None
    ) -> StepOutput:
        """Run one step, and call `meanwhile` once its decoding has been launched."""
        self._admit(step.prefills)
        logits: list[Tensor] = []
        batch_slots, positions = [], []
        rows = np.zeros(0, np.int64)  # of the draws, among the logits
        output = StepOutput()
        with _evaluating(self.model):
            if step.decoding is not None:
                decoded, rows = self.decoding.run(step.decoding)
                logits.append(decoded)
                batch_slots.append(step.decoding.batch_slots)
                positions.append(step.decoding.positions)
            meanwhile()
            if step.prefills:
                prefilled = self._prefill.run(step.prefills)
                shares = list(zip(step.prefills, prefilled.ends, strict=True))
                output.prompt_logprobs = [self._score_prompt(prefilled, *x) for x in shares]
                if complete := [(request, end) for request, end in shares if request.samples]:
                    rows = np.append(rows, sum(map(len, logits)) + np.arange(len(complete)))
                    logits.append(prefilled.logits_at([end - 1 for _, end in complete]))
                    batch_slots.append(np.array([request.batch_slot for request, _ in complete]))
                    positions.append(np.array([request.end - 1 for request, _ in complete]))
        if logits:
            draws = Draws(rows, np.concatenate(batch_slots), np.concatenate(positions))
            joined = logits[0] if len(logits) == 1 else torch.cat(logits)
            output.tokens, output.logprobs = self._sampler.sample(joined, draws, self.batch.tokens)
        return output

    def _admit(self, prefills: list[ScheduledRequest]) -> None:
        admitted = {x.batch_slot: x.new for x in prefills if x.new is not None}
        if not admitted:
            return
        self.decoding.graphs.check_model()  # only now, as it visits every module
        self.batch.admit(admitted)
        for batch_slot, new in admitted.items():
            self._sampler.admit(batch_slot, new.params, new.seed, new.prompt_length)

    def _score_prompt(
        self, prefilled: Prefilled, request: ScheduledRequest, end: int
    ) -> list[Logprob] | None:
        """Score the prompt tokens that `request` asks for, or return None if logits overflow.

        Its tokens stop at `end` among the packed ones.
        """
        admitted, shift, scores = self.batch.requests[request.batch_slot], end - request.end, []
        for start in range(0, len(request.scored), _SCORED_AT_ONCE):
            positions = np.array(request.scored[start : start + _SCORED_AT_ONCE])
            logits = prefilled.logits_at((positions + shift).tolist())
            if not logits.amax(-1).isfinite().all():
                return None
            targets = admitted.tokens[positions + 1].tolist()
            scores += score_tokens(logits, targets, admitted.params.prompt_logprobs or 0)
        return scores


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off for a while, in a model that its owner is also training."""
    if not model.training:
        yield
        return
    model.eval()
    try:
        yield
    finally:
        model.train()
