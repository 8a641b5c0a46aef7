"""Every test process loads PyTorch and Lightning, so the garbage collector is kept off them."""

from retro.process import importing

with importing():
    import retro.training  # noqa: F401
