"""Batches from a user's own `DataLoader`: dictionaries of the arguments of `RetroModel.forward`."""

from collections.abc import Mapping

from torch import Tensor

from retro.errors import RetroError, require
from retro.training.batches import Inputs

_ARGUMENTS = ("input_ids", "targets", "neighbor_ids", "document_ids")
_EXPECTED = "a dict of tensors: input_ids, targets, and any neighbor_ids and document_ids"


def plain_inputs(batch: object) -> Inputs:
    """Check a batch whose loss is wanted, and return its tensors."""
    if not isinstance(batch, Mapping):
        raise RetroError(f"a batch is a {type(batch).__name__}; give {_EXPECTED}")
    # A step needs no logits, whatever `forward` would be asked for.
    inputs = {name: x for name, x in batch.items() if x is not None and name != "return_logits"}
    for name, value in inputs.items():
        require(name in _ARGUMENTS, f"a batch has the key {name!r}; give {_EXPECTED}")
        kind = type(value).__name__
        require(isinstance(value, Tensor), f"a batch's {name} is a {kind}; give {_EXPECTED}")
    for name in ("input_ids", "targets"):
        require(name in inputs, f"a batch has no {name}; give {_EXPECTED}")
    shapes = [list(inputs[name].shape) for name in ("input_ids", "targets")]
    require(shapes[0] == shapes[1], f"targets has shape {shapes[1]}; give input_ids' {shapes[0]}")
    return inputs
