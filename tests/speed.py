"""Settings for every process that runs tests: pytest's own, and the ranks."""

import copy
import gc
from functools import cache
from types import SimpleNamespace

import yaml
from hydra._internal.hydra import Hydra
from omegaconf import _utils, base, grammar_parser, omegaconf

USUAL_GC_THRESHOLD = gc.get_threshold()
_get_mode = Hydra.get_mode


def _get_mode_if_set(hydra, config_name, overrides):
    """Hydra composes everything twice, the first time for `hydra.mode`, which conf/ leaves out."""
    if config_name == "train" and not any("hydra.mode" in word for word in overrides):
        return None
    return _get_mode(hydra, config_name, overrides)


@cache
def _parsed_yaml(text):
    return yaml.load(text, _utils.get_yaml_loader())


def _load_yaml_once(source, Loader):  # noqa: N803
    """Each composition reads the same dozen files."""
    text = source if isinstance(source, str) else source.read()
    try:
        return copy.deepcopy(_parsed_yaml(text))
    except yaml.YAMLError:  # whose message should name the file
        if source is not text:
            source.seek(0)
        return yaml.load(source, Loader)


def speed_up():
    omegaconf.yaml = SimpleNamespace(load=_load_yaml_once, dump=yaml.dump)
    base.parse = _utils.parse = cache(grammar_parser.parse)  # of interpolations
    Hydra.get_mode = _get_mode_if_set
    gc.set_threshold(50_000)  # tracing and composing make millions of short-lived objects
