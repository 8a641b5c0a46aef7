"""Modules that show our layers under NeMo's names."""

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from retro.compat.nemo.basics import InitMethod
from retro.compat.nemo.distributed import tensor_groups
from retro.errors import RetroError, require
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.parallel.sharding import shardings_of

_NEVER_CALLED = "this module only names parameters, and never runs; use its linear layers or norms"


class _Folder(nn.Module):
    """A part of NeMo's tree that only gives its children their names, and is never called."""

    def register_forward_hook(self, *args: Any, **options: Any) -> RemovableHandle:
        warnings.warn(_NEVER_CALLED, stacklevel=2)  # tools that hook every module must go on
        return super().register_forward_hook(*args, **options)

    def register_forward_pre_hook(self, *args: Any, **options: Any) -> RemovableHandle:
        warnings.warn(_NEVER_CALLED, stacklevel=2)
        return super().register_forward_pre_hook(*args, **options)

    def forward(self, *args: Any, **options: Any) -> NoReturn:
        raise RetroError(_NEVER_CALLED)


class _Layers(_Folder, nn.ModuleList):
    """A folder that can be indexed."""


class View(nn.Module):
    """A module whose children are a native module's linear layers and norms, under NeMo's names.

    So `state_dict`, `named_parameters` and casts act on the weights that run. The native module is
    not a child itself, and only the layers that are shown have any storage.
    """

    def __init__(self) -> None:
        super().__init__()
        self.groups = tensor_groups()

    def show(self, native: nn.Module, names: Mapping[str, str]) -> None:
        """Adopt the layers of `native`, which was built on the meta device, and give them storage.

        `names` maps NeMo's paths to theirs.
        """
        self.__dict__["_native"] = native
        for theirs, ours in names.items():
            *folders, name = theirs.split(".")
            parent: nn.Module = self
            for folder in folders:
                if not hasattr(parent, folder):
                    parent.add_module(folder, _Layers() if folder == "layers" else _Folder())
                parent = parent.get_submodule(folder)
            layer = native.get_submodule(ours).to_empty(device=torch.get_default_device())
            parent.add_module(name, layer)

    @property
    def native(self) -> Any:
        """The native module, in the same training mode as this one."""
        native = self.__dict__["_native"]
        # Lightning restores modes child by child, and never calls this module's `train`.
        if native.training != self.training:
            native.train(self.training)
        return native

    @torch.no_grad()
    def initialize(self, init_method: InitMethod, output_init_method: InitMethod) -> None:
        """Fill the weights. They are drawn whole, so a seed gives the same at any tensor size."""
        for layer in self.modules():
            if isinstance(layer, ColumnLinear | RowLinear):
                sharding, shape = layer.shardings["weight"], list(layer.weight.shape)
                shape[sharding.dim] = sharding.size
                whole = layer.weight.new_empty(shape)
                fill = output_init_method if isinstance(layer, RowLinear) else init_method
                fill(whole)
                layer.weight.copy_(sharding.shard(whole))
                if layer.bias is not None:
                    layer.bias.zero_()
            elif reset := getattr(layer, "reset_parameters", None):
                reset()

    def set_input_tensor(self, input_tensor: Any) -> None:
        """Accept None, which is what a pipeline hands its first stage. There is no other stage."""
        tensors = input_tensor if isinstance(input_tensor, list) else [input_tensor]
        require(all(x is None for x in tensors), "set_input_tensor is for the decoder; pass None")

    def state_dict_for_save_checkpoint(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return `state_dict()`."""
        return self.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Take whole tensors as well as this rank's shards, and a stack's nested form."""
        nested = state.get(prefix + "model")
        if isinstance(nested, Mapping):
            del state[prefix + "model"]
            state.update({f"{prefix}model.{name}": x for name, x in nested.items()})
            state.update(self.named_buffers(prefix.removesuffix(".")))  # which that form lacks
        for name, sharding in shardings_of(self).items():
            tensor = state.get(prefix + name)
            if tensor is not None and tensor.shape[sharding.dim :][:1] == (sharding.size,):
                state[prefix + name] = sharding.shard(tensor)
        super()._load_from_state_dict(state, prefix, *others)


def require_shape(name: str, tensor: Tensor | None, *expected: int | str) -> Tensor:
    """Return `tensor` if it has the `expected` shape, in which a string stands for any size."""
    if tensor is not None and _has_shape(tensor, expected):
        return tensor
    shape = None if tensor is None else list(tensor.shape)
    raise RetroError(f"{name} has shape {shape}; give [{', '.join(map(str, expected))}]")


def _has_shape(tensor: Tensor, expected: tuple[int | str, ...]) -> bool:
    if tensor.ndim != len(expected):
        return False
    pairs = zip(expected, tensor.shape, strict=True)
    return all(isinstance(wanted, str) or wanted == size for wanted, size in pairs)
