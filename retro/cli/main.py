"""The entry point: parse, run the command, and turn bad input into one line."""

import importlib
import logging
import os
import sys

from retro.cli.parser import parse
from retro.cli.process import end_with_launcher, importing
from retro.errors import RetroError


def main() -> None:
    end_with_launcher()
    _log_to_stderr()
    try:
        arguments = parse(sys.argv[1:])
        module, function = arguments.handler.split(":")
        with importing():
            handler = getattr(importlib.import_module(f"retro.cli.{module}"), function)
        handler(arguments)
        sys.stdout.flush()
    except RetroError as error:
        _fail(str(error))
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _fail(f"{error}; check the path, its permissions and the free disk space")
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(message: str) -> None:
    print("retro: error:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(2)


def _log_to_stderr() -> None:
    logger = logging.getLogger("retro")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
