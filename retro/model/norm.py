"""PyTorch's two norms, run by the device's back end."""

from torch import Tensor, nn

from retro.config import RetroConfig
from retro.ops.backends import backend_for


class LayerNorm(nn.LayerNorm):
    feeds_matmuls = False

    def forward(self, x: Tensor) -> Tensor:
        backend = backend_for(x, self.training)
        return backend.norm(x, self.weight, self.bias, True, self.eps, self.feeds_matmuls)


class RMSNorm(nn.RMSNorm):
    eps: float
    feeds_matmuls = False

    def forward(self, x: Tensor) -> Tensor:
        backend = backend_for(x, self.training)
        return backend.norm(x, self.weight, None, False, self.eps, self.feeds_matmuls)


def make_norm(
    config: RetroConfig, size: int, wanted: object = True, feeds_matmuls: bool = False
) -> nn.Module:
    if not wanted:
        return nn.Identity()
    module = (RMSNorm if config.norm == "rmsnorm" else LayerNorm)(size, config.norm_epsilon)
    module.feeds_matmuls = feeds_matmuls
    return module


def final_norm(config: RetroConfig, size: int, wanted: bool = True) -> nn.Module:
    """The norm after a stack. Post-norm blocks already end with one."""
    return make_norm(config, size, wanted and config.norm_placement != "post")
