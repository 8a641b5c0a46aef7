"""The Lightning module."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from retro.config import IGNORED, OptimizerConfig, RetroConfig
from retro.errors import require
from retro.model.retro import RetroModel, RetroOutput
from retro.parallel.collectives import all_sum
from retro.parallel.sharding import gather_state, gradient_norm, shard_state
from retro.retrieval.database import Database
from retro.retrieval.sequences import Condition
from retro.tokenizer import Tokenizer
from retro.training.batches import Inputs, MicroBatch
from retro.training.metrics import Meter, publish
from retro.training.strategy import groups_of

_VALIDATION_METRICS = {"retrieval": "val_loss", "random": "val_loss_random"}


class RetroModule(pl.LightningModule):
    """Trains a new model, which is built once the process groups exist, or a given one."""

    model: RetroModel

    def __init__(
        self,
        model: RetroConfig | RetroModel,
        optimizer: OptimizerConfig | None = None,
        *,
        seed: int = 0,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self.tokenizer: Tokenizer | None = None
        if isinstance(model, RetroModel):
            self.model, self.tokenizer = model.train(), model.tokenizer
        self.config = model.config if isinstance(model, RetroModel) else model
        self.optimizer_config = optimizer or OptimizerConfig()
        self.seed = seed
        self.meter = Meter()
        self._score: Callable[..., RetroOutput] = (
            torch.compile(self.forward, fullgraph=True, dynamic=False) if compile else self.forward
        )

    def bind(self, database: Database, sequence_length: int) -> None:
        """Take the tokenizer and the length that the model is about to learn with."""
        database.check_model(self.config, self.tokenizer)
        self.tokenizer = database.tokenizer
        self.config = dataclasses.replace(self.config, sequence_length=sequence_length)

    def configure_model(self) -> None:
        groups, given = groups_of(self.trainer), getattr(self, "model", None)
        if given is None or given.groups != groups:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                self.model = RetroModel(self.config, groups)
            if given is not None:
                weights = gather_state(given, given.state_dict().items())
                self.model.load_state_dict(shard_state(self.model, weights.items()))
        self.model.config, self.model.tokenizer = self.config, self.tokenizer

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings = self.optimizer_config
        decayed: dict[str, Any] = {"params": []}
        kept: dict[str, Any] = {"params": [], "weight_decay": 0.0}
        for name, parameter in self.named_parameters():
            is_matrix = parameter.ndim == 2 and name.endswith(("weight", "projection"))
            (decayed if is_matrix else kept)["params"].append((name, parameter))
        return torch.optim.AdamW(
            [decayed, kept],
            lr=settings.lr,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            # Lightning leaves fp16 gradients scaled for a fused optimizer, too early to clip them.
            fused=getattr(self.trainer.precision_plugin, "scaler", None) is None,
        )

    def forward(self, *args: Any, **kwargs: Any) -> RetroOutput:
        output: RetroOutput = self.model(*args, **kwargs)
        return output

    def on_train_start(self) -> None:
        total = self.trainer.estimated_stepping_batches
        require(0 < total < float("inf"), "the schedule needs an end; set trainer.max_steps")
        self.total_steps = int(total)
        self.meter.start()

    def training_step(self, batch: MicroBatch) -> Tensor:
        self._batch_step = self.global_step
        if self.config.dropout or self.config.attention_dropout:
            # Tensor ranks must drop the same units, and a resumed run those it would have dropped.
            torch.manual_seed(hash((self.seed, batch.number)))
        losses = self._score(**batch.inputs, return_logits=False).token_losses
        assert losses is not None
        share = losses.sum() / max(1, batch.step_targets)
        self.meter.add_loss(share)
        # Lightning and DDP average over micro-batches and ranks; the shares are to be summed.
        return share * (self.trainer.accumulate_grad_batches * self.model.groups.data.size)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        settings = self.optimizer_config
        self._lr = settings.lr * settings.lr_factor(self.global_step, self.total_steps)
        for group in optimizer.param_groups:
            group["lr"] = self._lr
        self._grad_norm = gradient_norm(self.model, self.model.groups.tensor)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val is None or gradient_clip_val <= 0:
            return
        if gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        else:
            torch.nn.utils.clip_grads_with_norm_(
                self.parameters(), gradient_clip_val, self._grad_norm
            )

    def on_train_batch_end(self, outputs: Any, batch: MicroBatch, batch_idx: int) -> None:
        if self.global_step == self._batch_step:  # gradients are still accumulating
            return
        loss = self.meter.end_step(batch.step_targets)
        step, interval = self.global_step, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if step >= self.total_steps:
            self.trainer.should_stop = True  # which makes Lightning validate one last time
        if self.trainer.should_stop or (interval and step % interval == 0):
            loss = all_sum(loss, self.model.groups.data)
            require(
                loss.isfinite(),
                f"the loss is {loss.item()} at step {step}; train anew with a lower optimizer.lr",
            )
            metrics = {"train_loss": loss.item(), "grad_norm": self._grad_norm.item()}
            publish(self, metrics | {"learning_rate": self._lr} | self.meter.read())

    def on_validation_epoch_start(self) -> None:
        self.meter.pause()
        self._validation: dict[Condition, Tensor] = {}  # the total loss, and the count of targets

    def validation_step(self, batch: dict[Condition, list[Inputs]]) -> None:
        for condition, micro_batches in batch.items():
            for inputs in micro_batches:
                losses = self(**inputs, return_logits=False).token_losses
                sums = torch.stack([losses.sum(), (inputs["targets"] != IGNORED).sum()]).double()
                self._validation[condition] = self._validation.get(condition, 0) + sums

    def on_validation_epoch_end(self) -> None:
        metrics = {}
        for condition, sums in self._validation.items():
            loss, count = all_sum(sums, self.model.groups.data).tolist()
            metrics[_VALIDATION_METRICS[condition]] = loss / max(1, count)
        if not self.trainer.sanity_checking:
            publish(self, metrics)
        self.meter.start()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["seconds"] = self.meter.seconds
        self._convert_tensors(checkpoint, gather_state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.meter.seconds = checkpoint["seconds"]
        self._convert_tensors(checkpoint, shard_state)

    def _convert_tensors(
        self, checkpoint: dict[str, Any], convert: Callable[..., dict[str, Tensor]]
    ) -> None:
        """Go between shards and whole tensors, without touching the live optimizer's state."""
        checkpoint["state_dict"] = convert(self, checkpoint["state_dict"].items())
        for optimizer in checkpoint.get("optimizer_states", []):
            names = parameter_names(optimizer)
            states = {index: dict(state) for index, state in sorted(optimizer["state"].items())}
            # Moments are shaped and sharded like their parameters; the step count is a scalar.
            kinds = {kind for state in states.values() for kind, x in state.items() if x.ndim}
            for kind in sorted(kinds):
                moments = convert(self, [(names[i], state[kind]) for i, state in states.items()])
                for index, state in states.items():
                    state[kind] = moments[names[index]]
            optimizer["state"] = states


def parameter_names(optimizer_state: dict[str, Any]) -> list[str]:
    """The name of each parameter in an optimizer's state dict, by its index there."""
    return [name for group in optimizer_state["param_groups"] for name in group["param_names"]]
