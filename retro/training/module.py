"""`RetroModule`, which tells Lightning how to train a `RetroModel`.

Lightning owns the loop, and calls the hooks below in the order in which they are written. One step,
which is one update of the weights, goes like this:

1. Batch. `batches.TrainingBatches` picks the step's sequences from the seed and the step's number,
   and counts the targets in this global batch. Each data-parallel rank takes an equal share.
2. Micro-batches. A rank's share is cut into micro-batches, and `data.py` sets Lightning's
   `accumulate_grad_batches` to their number. Points 3 to 5 run once for each.
3. Forward. `training_step` seeds dropout and calls `RetroModel.forward_step`, which returns the
   sum of the token losses. Lightning has switched autocast on around it.
4. Loss scaling. The step's loss is the mean over all targets of the global batch, so that sum is
   divided by their count. Lightning and DDP will average what ought to be added up, so it is also
   multiplied by the number that they divide by. In fp16, Lightning's loss scaler comes on top.
5. Backward. Lightning clears the gradients before the step's first backward pass, and they add up
   over the micro-batches. During the last, DDP averages them over the replicas (`strategy.py`).
   With sharded weights, FSDP does so during each, and leaves a replica its share (`model/fsdp.py`).
6. Gradient sums. `on_before_optimizer_step` adds those that are left: between the replicas of a
   pipeline, between sequence ranks, and between stages that share the embedding
   (`parallel/gradients.py`). It then finds the whole gradient's norm, and sets the learning rate.
7. Clipping. `configure_gradient_clipping` scales the gradients down by that norm.
8. Optimizer. AdamW updates the weights. With replicas, each updates a part of them, and unless they
   are sharded sends it to the others (`optimizer.py`).
9. Logging. `on_train_batch_end` sums the loss over the data-parallel ranks, and logs it with the
   speed (`metrics.py`). Any checkpoint is saved just before the next step (`checkpoints.py`).

A pipeline differs in points 2 to 5. Lightning sees a rank's whole share as one batch, and
`training_step` gives it to `pipeline.Pipeline`, which cuts it up and runs both passes.
"""

import dataclasses
import logging
import math
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor

from retro.checkpoint.stored_model import Recipe, StoredModel
from retro.config import OptimizerConfig, RetroConfig
from retro.config.run import Compile, check_compile
from retro.errors import RetroError, require
from retro.model.compiler import Compiler
from retro.model.drawn import Drawn
from retro.model.flops import flops_per_token
from retro.model.inputs import count_targets
from retro.model.loading import meta_model
from retro.model.opening import open_model
from retro.model.retro import RetroModel, RetroOutput
from retro.model.retrofit import freeze_base
from retro.ops.hardware import peak_flops, peak_memory, synchronize
from retro.ops.tensors import matmul_dtype
from retro.parallel.collectives import all_gather_object, raw_all_reduce
from retro.parallel.gradients import (
    average_gradients,
    clip_gradients,
    finalize_model_grads,
    gradient_norm,
    local_gradients,
)
from retro.parallel.groups import Group, Groups
from retro.retrieval.database import Database
from retro.tokenizer import Tokenizer
from retro.tokenizer.loading import tokenizer_files, tokenizer_from_files
from retro.training.apex import check_apex, fuse_norms
from retro.training.batches import Inputs, MicroBatch, plain_inputs
from retro.training.building import Builder
from retro.training.compiling import estimated_seconds, repays_compiling
from retro.training.lightning_checkpoint import gather_checkpoint, shard_checkpoint
from retro.training.metrics import Meter, log_metrics
from retro.training.optimizer import make_optimizer, set_learning_rates
from retro.training.pipeline import Pipeline
from retro.training.strategy import (
    groups_of,
    host_group_of,
    is_plain_ddp,
    layout_of,
    settle_buckets,
)
from retro.training.validation import LossSums, ValidationBatch

log = logging.getLogger(__name__)

_HIGHEST_LOSS = math.log(sys.float_info.max)  # whose perplexity is still a number
_NO_CONFIG = (
    "`model` is missing, and no checkpoint records it; give the RetroConfig, as in "
    "RetroModule.load_from_checkpoint(path, model=config)"
)


class RetroModule(pl.LightningModule):
    """Trains a given model, or a new one, which is built once the process groups exist.

    Batches come from a `RetroDataModule`, or from any loader of dictionaries with the arguments of
    `RetroModel.forward`. Such dictionaries all weigh the same in a step, as is usual in Lightning.

    With `minutes`, training lasts that long, and the learning rate's decay follows the clock.
    """

    model: RetroModel

    def __init__(
        self,
        model: RetroConfig | RetroModel | StoredModel | Mapping[str, Any] | None = None,
        optimizer: OptimizerConfig | Mapping[str, Any] | None = None,
        *,
        seed: int = 0,
        compile: Compile = "auto",
        apex_norms: bool = False,
        minutes: float | None = None,
    ) -> None:
        super().__init__()
        check_compile(compile)
        if model is None:
            raise RetroError(_NO_CONFIG)
        if isinstance(model, Mapping):  # as a checkpoint holds it
            model = RetroConfig.from_dict(model)
        if isinstance(optimizer, Mapping):
            optimizer = OptimizerConfig.from_dict(optimizer)
        self.config = model if isinstance(model, RetroConfig) else model.config
        self.tokenizer: Tokenizer | None = getattr(model, "tokenizer", None)
        self._stored = model if isinstance(model, StoredModel) else None
        if isinstance(model, RetroModel):
            self.model = model.train()
        self.optimizer_config = optimizer or OptimizerConfig()
        self.seed = seed
        self.meter = Meter()
        self.compiles = compile
        self.apex_norms = apex_norms
        self.minutes = minutes
        self.run_settings: dict[str, Any] = {}  # which a run sets, for the model card
        self.resumes = False  # which a run sets, if it is about to load a checkpoint
        self._has_random_weights = False
        self._micro_batches: tuple[int, int] | None = None  # their size and count, if known
        self._pipeline: Pipeline | None = None
        self._validated_step: int | None = None
        self._dictionary_targets: list[int] = []  # the counts in this step's dictionary batches

    @property
    def groups(self) -> Groups:
        """The groups that split the model. Under Lightning's own DDP, nothing splits it."""
        if self._trainer is None or is_plain_ddp(self.trainer):
            return Groups()
        return groups_of(self.trainer)

    @property
    def data_group(self) -> Group:
        """The ranks that share out a step's global batch."""
        if is_plain_ddp(self.trainer):
            return Group.world()
        return self.groups.data

    @property
    def _freezes_base(self) -> bool:
        return self.optimizer_config.freezes_base(self.config)

    def forward(self, *args: Any, **kwargs: Any) -> RetroOutput:
        """Call `RetroModel.forward`. Training does not come through here."""
        if not hasattr(self, "model"):
            self.configure_model()
        output: RetroOutput = self.model(*args, **kwargs)
        return output

    def recipe(self) -> Recipe:
        """Return how the model was trained before, and then this run so far, if it is one."""
        if not self.run_settings:
            return self.model.recipe
        return [*self.model.recipe, {"steps": self.global_step, **self.run_settings}]

    # Before the first step

    def bind(
        self,
        database: Database | None,
        sequence_length: int,
        micro_batches: tuple[int, int] | None = None,
    ) -> None:
        """Take a data module's tokenizer, sequence length, and micro-batches' size and count."""
        if database:
            database.check_model(self.config, self.tokenizer)
            self.tokenizer = database.tokenizer.with_chat_from(self.tokenizer)
        self._micro_batches = micro_batches
        self.config = dataclasses.replace(self.config, sequence_length=sequence_length)

    def configure_model(self) -> None:
        """Build or load this rank's part of the model."""
        builder = Builder(self.config, self._freezes_base, self.groups)
        if trainer := self._trainer:  # `load_from_checkpoint` has none
            check_apex(trainer, optimizer=self.optimizer_config.apex, norms=self.apex_norms)
            layout, device = layout_of(trainer), trainer.strategy.root_device
            self.optimizer_config.check_layout(layout)
            builder = dataclasses.replace(
                builder, layout=layout, device=device, precision=trainer.precision
            )
        if hasattr(self, "model"):
            self.model = builder.adopt(self.model)
        else:
            stored = self._stored or Drawn.of(self.config, self.seed)
            self.model = builder.load(stored, self.resumes)
            self._has_random_weights = not self._stored
        self.model.config, self.model.tokenizer = self.config, self.tokenizer
        self.optimizer_config.check_model(self.config)
        if self._freezes_base:
            freeze_base(self.model)
        if self.apex_norms and self._trainer:
            fuse_norms(self.model)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Build AdamW. It has no scheduler, as `on_before_optimizer_step` sets the rate."""
        # For a fused optimizer Lightning leaves fp16 gradients scaled, and they cannot be clipped.
        fused = getattr(self.trainer.precision_plugin, "scaler", None) is None
        groups = self.model.groups
        # Sharded weights leave each rank with its share of the optimizer's state as it is.
        replicas = groups.replicas if groups.weights.size == 1 else Group()
        return make_optimizer(self, self.config, self.optimizer_config, replicas, fused)

    def on_fit_start(self) -> None:
        """Start any pipeline, and fix the order in which DDP sums gradients."""
        self._start_pipeline()
        # The encoder is listed last, but runs before most of the decoder.
        named = sorted(self.model.named_parameters(), key=lambda x: not x[0].startswith("encoder"))
        settle_buckets(self.trainer.strategy.model, (parameter for _, parameter in named))

    def _start_pipeline(self) -> None:
        """Build the schedule, if the model is a pipeline's and has none yet."""
        if self.model.groups.pipeline.size == 1 or self._pipeline:
            return
        if self._micro_batches is None:
            raise RetroError("a pipeline takes its batches from a RetroDataModule; give one")
        self.model.groups.layout.check_micro_batches(self._micro_batches[1])
        self._pipeline = Pipeline(self.model, self._micro_batch_context, *self._micro_batches)

    def on_train_start(self) -> None:
        """Find where the schedule ends, decide whether to compile, and start the clock."""
        require(
            not (self.config.lora_rank and self._has_random_weights),
            "lora_rank would train updates of frozen random weights; give "
            "RetroModel.from_pretrained(model, lora_rank=...) in place of a config",
        )
        steps = self.trainer.estimated_stepping_batches
        require(
            self.minutes or 0 < steps < math.inf, "the schedule needs an end; set trainer.max_steps"
        )
        self.total_steps = 0 if self.minutes else int(steps)
        self._share_of_time = self._read_share_of_time()
        with self.trainer.precision_plugin.forward_context():
            dtype = matmul_dtype(next(self.parameters()))
        self._flops_per_token = self._count_flops()
        self._peak_flops = peak_flops(self.device, dtype) * self.trainer.world_size
        if self._should_compile(dtype):
            self.model.compile_layers(Compiler(falls_back=self.compiles == "auto"))
            self.meter.exclude_next_step()
            if self.trainer.is_global_zero:
                log.info("Compiling the blocks, so the first step may take a minute or two")
        self.meter.start()

    def _count_flops(self) -> float:
        """Return a token's FLOPs in the full model, of which this rank may hold only a part."""
        full_model = self.model
        if full_model.groups.tensor.size > 1 or full_model.groups.pipeline.size > 1:
            full_model = meta_model(self.config, Groups(), self._freezes_base)
        return flops_per_token(full_model)

    def _should_compile(self, dtype: torch.dtype) -> bool:
        if self.compiles != "auto":
            return self.compiles is True
        if self._micro_batches is None or self.apex_norms:  # shapes may vary; Apex would not run
            return False
        if self.minutes:
            return repays_compiling(self.model, dtype, 60 * self.minutes)
        size, count = self._micro_batches
        seconds = estimated_seconds(
            self.model, self._flops_per_token, size, count * self.total_steps
        )
        return repays_compiling(self.model, dtype, seconds)

    # One step

    def training_step(self, batch: MicroBatch | Inputs, batch_idx: int = 0) -> Tensor:
        """Run a micro-batch forwards, and return the loss for Lightning's backward pass."""
        self._step_of_batch = self.global_step
        if not isinstance(batch, MicroBatch):
            batch = self._as_micro_batch(plain_inputs(batch))
        step_targets = max(1, batch.step_targets)
        # Lightning divides by the accumulated batches, and DDP by data ranks * context ranks.
        undo_averaging = self._batches_per_step * self.model.groups.context.size
        if self._pipeline:  # which runs the backward passes too, so the result is only logged
            self._clear_gradients(self.trainer.optimizers[0])
            scale = undo_averaging / step_targets
            loss_share = self._pipeline.run(batch.inputs, batch.number, scale) / undo_averaging
        else:
            self._seed_dropout(batch.number)
            (loss_sum,) = self.model.forward_step(**batch.inputs)
            loss_share = loss_sum / step_targets
        self.meter.add_loss(loss_share)  # the shares of a step add up to its mean loss
        return loss_share * undo_averaging

    @property
    def _batches_per_step(self) -> int:
        """The number of Lightning's batches in a step, on all data-parallel ranks together."""
        return self.trainer.accumulate_grad_batches * self.data_group.size

    def _as_micro_batch(self, inputs: Inputs) -> MicroBatch:
        """Wrap a dictionary, as if the step's other batches had as many targets as it has."""
        targets = count_targets(self.config, inputs["input_ids"], inputs["targets"])
        self._dictionary_targets.append(targets)
        number = self.trainer.fit_loop.total_batch_idx * self.data_group.size + self.data_group.rank
        return MicroBatch(inputs, number, targets * self._batches_per_step)

    def _seed_dropout(self, number: Tensor | int, stage: int = 0) -> None:
        """Seed from the micro-batch's `number`, so that a resumed run draws the same masks.

        Seeds differ only between pipeline stages, and ranks that hold different positions.
        """
        if not (self.model.training and (self.config.dropout or self.config.attention_dropout)):
            return
        groups, key = self.model.groups, [self.seed, int(number)]
        ranks = stage, groups.context.rank, groups.sequence.rank
        if any(ranks):
            key += ranks
        seed = hash(tuple(key))
        # Not `torch.manual_seed`, which would also reseed the GPUs that this run does not use.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def _micro_batch_context(self, number: Tensor, stage: int) -> AbstractContextManager[Any]:
        """Seed dropout and return autocast, for one of the forward passes of a pipeline."""
        self._seed_dropout(number, stage)
        return self.trainer.precision_plugin.forward_context()

    def optimizer_zero_grad(
        self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer
    ) -> None:
        """Clear the last step's gradients. A pipeline has this step's by now, and keeps them."""
        if not self._pipeline:
            self._clear_gradients(optimizer)

    def _clear_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        # Under DDP they are views of its buckets, and new ones would double their memory.
        groups = self.model.groups
        optimizer.zero_grad(set_to_none=groups.replicas.size == 1 or not groups.layout.uses_ddp)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass, unless a pipeline has run it within `training_step`."""
        if not self._pipeline:
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Complete the gradients, find their norm, and set the step's learning rate."""
        groups = self.model.groups
        if not groups.layout.uses_ddp:
            average_gradients(self, groups.replicas)
        finalize_model_grads(self.model, groups)
        self._grad_norm = gradient_norm(self.model, groups)
        settings = self.optimizer_config
        if self.minutes:
            factor = settings.lr_factor_at(self.global_step, self._share_of_time)
        else:
            factor = settings.lr_factor(self.global_step, self.total_steps)
        set_learning_rates(optimizer, settings, factor)
        self._lr = settings.lr * factor

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip by the norm over all ranks' shards. Lightning would take only this rank's."""
        if gradient_clip_val is None or gradient_clip_val <= 0:
            return
        if gradient_clip_algorithm == "value":
            for gradient in local_gradients(self).values():
                gradient.clamp_(-gradient_clip_val, gradient_clip_val)
        else:
            clip_gradients(self, self._grad_norm, gradient_clip_val)

    def on_train_batch_end(self, outputs: Any, batch: MicroBatch | Inputs, batch_idx: int) -> None:
        """After a step's last micro-batch, decide whether to stop, and log if that is due."""
        if self.global_step == self._step_of_batch:  # gradients are still accumulating
            return
        if isinstance(batch, MicroBatch):
            loss_share = self.meter.end_step(batch.step_targets)
        else:
            counts, self._dictionary_targets = self._dictionary_targets, []
            loss_share = self.meter.end_step(sum(counts) * self.data_group.size)
            # An epoch's last step may have had fewer batches than the shares allowed for.
            loss_share = loss_share * self.trainer.accumulate_grad_batches / len(counts)
        if self.is_finished():
            self.trainer.should_stop = True  # which makes Lightning validate one last time
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if self.trainer.should_stop or (interval and self.global_step % interval == 0):
            self._log_step(loss_share)

    def is_finished(self) -> bool:
        """Return whether the steps or the minutes are used up. Every rank must call this."""
        if self.minutes:
            self._share_of_time = self._read_share_of_time()
            return self._share_of_time >= 1
        return self.global_step >= self.trainer.estimated_stepping_batches

    def _read_share_of_time(self) -> float:
        """Return the share of `minutes` that is over. All ranks go by the first one's clock."""
        if not self.minutes:
            return 0.0
        return self.trainer.strategy.broadcast(self.meter.seconds) / (60 * self.minutes)

    def _log_step(self, loss_share: Tensor) -> None:
        """Log the step's loss, the speed since the last call, and the fullest rank's memory."""
        loss = raw_all_reduce(loss_share, self.data_group).item()
        require(
            math.isfinite(loss),
            f"the loss is {loss} at step {self.global_step}; train anew with a lower optimizer.lr",
        )
        metrics = {"train_loss": loss, "grad_norm": self._grad_norm.item()}
        metrics["learning_rate"] = self._lr
        metrics |= self.meter.read()
        if self._micro_batches:  # or else the length, and so the work for a token, is not known
            metrics["mfu"] = metrics["tokens_per_second"] * self._flops_per_token / self._peak_flops
        peaks = all_gather_object(peak_memory(self.device), host_group_of(self.trainer))
        metrics["peak_memory_gib"] = max(peaks) / 2**30
        log_metrics(self, metrics)

    # After the last step

    @torch.no_grad()
    def check_last_step(self, inputs: Inputs) -> None:
        """Refuse weights that the last step has ruined, which only a further pass can show."""
        if self._validated_step == self.global_step:
            return
        self._loss_sums = LossSums(self.config, self._loss_sum)
        self.eval()
        with self.trainer.precision_plugin.forward_context():
            self._loss_sums.add(inputs)
        self.train()
        self._mean_losses("loss")

    def on_train_end(self) -> None:
        self.model.compile_layers(None)

    def teardown(self, stage: str) -> None:
        self._pipeline, self._dictionary_targets = None, []

    # Validation, testing and prediction

    def on_validation_start(self) -> None:
        self._start_pipeline()

    def on_validation_epoch_start(self) -> None:
        synchronize(self.device)  # so that the last step counts as training
        self.meter.pause()
        self._loss_sums = LossSums(self.config, self._loss_sum)

    def validation_step(
        self, batch: ValidationBatch, batch_idx: int = 0, dataloader_idx: int | None = None
    ) -> None:
        """Add up a batch's losses, separately with real and with random neighbours."""
        self._loss_sums.add(batch, dataloader_idx)

    def _loss_sum(self, inputs: Inputs) -> Tensor:
        if self._pipeline:
            return self._pipeline.run(inputs)
        (loss_sum,) = self.model.forward_step(**inputs)
        return loss_sum

    def on_validation_epoch_end(self) -> None:
        metrics = self._mean_losses("val_loss")
        self._validated_step = self.global_step
        if not self.trainer.sanity_checking:
            log_metrics(self, metrics)
        self.meter.start()

    def _mean_losses(self, name: str) -> dict[str, float]:
        """Return the losses over all the epoch's targets, under keys that start with `name`."""
        metrics = self._loss_sums.means(name, self.data_group)
        for loss in metrics.values():
            require(
                loss < _HIGHEST_LOSS or self.trainer.state.fn != TrainerFn.FITTING,
                f"the loss is {loss:g} at step {self.global_step}; train anew with a lower "
                "optimizer.lr",
            )
        return metrics

    def on_test_start(self) -> None:
        self.on_validation_start()

    def on_test_epoch_start(self) -> None:
        self._loss_sums = LossSums(self.config, self._loss_sum)

    def test_step(
        self, batch: Inputs, batch_idx: int = 0, dataloader_idx: int | None = None
    ) -> None:
        self._loss_sums.add(batch, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        log_metrics(self, self._mean_losses("test_loss"))

    def predict_step(
        self, batch: Inputs | Tensor, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> RetroOutput:
        output: RetroOutput = self(**batch) if isinstance(batch, Mapping) else self(batch)
        return output

    # Lightning's `.ckpt` files, which a plain `Trainer` writes. A run has `checkpoints.py` instead.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what rebuilds this module, and gather the shards on the first rank."""
        arguments = {  # as plain values, which `weights_only` can load
            "model": self.config.to_dict(),
            "optimizer": self.optimizer_config.to_dict(),
            "seed": self.seed,
            "compile": self.compiles,
            "apex_norms": self.apex_norms,
            "minutes": self.minutes,
        }
        checkpoint["seconds"], checkpoint["recipe"] = self.meter.seconds, self.recipe()
        key = self.CHECKPOINT_HYPER_PARAMS_KEY  # which `load_from_checkpoint` builds a module from
        checkpoint[key] = {**arguments, **checkpoint.get(key, {})}
        if self.tokenizer:
            checkpoint["tokenizer"] = tokenizer_files(self.tokenizer)
        gather_checkpoint(checkpoint, self, self.model)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the clock and the tokenizer, and cut the tensors down to this rank's shards."""
        if self._trainer:  # which resumes; a module that is only loaded starts its own clock
            self.meter.seconds = checkpoint["seconds"]
        self.model.recipe = checkpoint.get("recipe", [])
        if self.tokenizer is None and "tokenizer" in checkpoint:
            self.tokenizer = self.model.tokenizer = tokenizer_from_files(checkpoint["tokenizer"])
        shard_checkpoint(checkpoint, self, self.model.groups)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load weights, into a model that is built first if need be, as after `ddp_spawn`."""
        if not hasattr(self, "model"):
            self.configure_model()
        self._has_random_weights = False
        return super().load_state_dict(*args, **kwargs)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load a `.ckpt` file as Lightning does, or the weights of a run, checkpoint or model."""
        if not (isinstance(checkpoint_path, str | os.PathLike) and os.path.isdir(checkpoint_path)):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        device = kwargs.pop("map_location", next(iter(args), None))
        for name in ("strict", "weights_only"):  # both always hold for a folder
            kwargs.pop(name, None)
        module = cls(open_model(checkpoint_path), **kwargs)
        module.configure_model()
        return module.to(device or "cpu")
