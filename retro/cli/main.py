"""The entry point: parse, run the command, and turn an ordinary failure into one line."""

import ctypes
import importlib
import os
import re
import signal
import sys

from retro.cli.output import in_command_words, log_to_stderr
from retro.cli.parser import make_parser
from retro.errors import RetroError, is_out_of_memory, one_line, require_supported_system
from retro.parallel.launch import is_torchrun_rank
from retro.process import importing
from retro.terminal import escaped_line

_PR_SET_PDEATHSIG = 1
# How gloo and NCCL report that a peer has gone. That rank has said why.
_LOST_RANK = re.compile("Connection (closed|reset) by peer|remote process exited|Broken pipe")


def main() -> None:
    log_to_stderr()
    try:
        arguments = make_parser().parse_args(sys.argv[1:])
        require_supported_system()
        if is_torchrun_rank():  # outliving a killed launcher, it would keep its GPU and the lock
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        module, function = arguments.handler.split(":")
        with importing():
            handler = getattr(importlib.import_module(f"retro.cli.{module}"), function)
        handler(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not (message := _explained(error)):
            raise
        print("retro: error:", escaped_line(in_command_words(message)), file=sys.stderr)
        sys.exit(2)


def _explained(error: Exception) -> str | None:
    """Return the cause and the remedy of a failure, or None if it is a fault of ours."""
    if isinstance(error, RetroError):
        return str(error)
    if is_out_of_memory(error):
        return (
            f"out of memory ({one_line(error)}); use a smaller model, batch or sequence length, "
            "or more devices"
        )
    if isinstance(error, OSError):
        return f"{error}; check the path, its permissions and the free disk space"
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):  # from pathlib
        return f"{error}; mend the link, or give another path"
    if isinstance(error, RuntimeError) and _LOST_RANK.search(str(error)):
        return "another rank has stopped; see its error, and then repeat the command"
    return None
