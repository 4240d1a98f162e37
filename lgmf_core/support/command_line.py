"""Build a command-line program from a package of command modules.

A command module has a docstring, `add_arguments(parser)` and `run_command(arguments)`. It
imports heavy libraries lazily, which keeps `--help` fast.
"""

import argparse
import atexit
import gc
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

from lgmf_core.support.errors import LgmfError

INTERRUPTED_EXIT_STATUS = 130


def run_program(
    name: str, description: str, commands: ModuleType, arguments: Sequence[str] | None
) -> int:
    """Run the command that `arguments` select.

    Args:
        name: The program's name, which prefixes error messages.
        description: The program's summary in `--help`.
        commands: A package with one module per command, named after the command.
        arguments: The command line, or None for `sys.argv`.

    Returns:
        The exit status: the command's, 1 after an error, or 130 after an interrupt.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every locale can print ε.
    parser = argparse.ArgumentParser(prog=name, description=description)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module_info in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{module_info.name}")
        subparser = subparsers.add_parser(
            module_info.name, help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    namespace = parser.parse_args(arguments)
    # Full garbage collections take over a second while the libraries load, and again at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    # Triton, which torch.func loads, would report its frozen objects as leaks.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    try:
        return namespace.run_command(namespace) or 0
    except LgmfError as error:
        print(f"{name}: {error}", file=sys.stderr)
    except OSError as error:
        print(f"{name}: {error}. Check the path, its permissions and the disk.", file=sys.stderr)
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_STATUS
    return 1
