"""Settings for every process that runs tests: pytest's own, and the ranks."""

import gc

from hydra._internal.hydra import Hydra

USUAL_GC_THRESHOLD = gc.get_threshold()
_get_mode = Hydra.get_mode


def _get_mode_if_set(hydra, config_name, overrides):
    """Hydra composes everything twice, the first time for `hydra.mode`, which conf/ leaves out."""
    if config_name == "train" and not any("hydra.mode" in word for word in overrides):
        return None
    return _get_mode(hydra, config_name, overrides)


def speed_up():
    Hydra.get_mode = _get_mode_if_set
    gc.set_threshold(50_000)  # tracing and composing make millions of short-lived objects
