"""The `gemma3n` command. Results go to stdout; progress, speed and errors go to stderr."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from ..errors import Error
from .arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a model can write characters that a legacy console lacks
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"gemma3n: warning: {message}", file=sys.stderr)
            importlib.import_module(f".{args.command}", __name__).run(args)  # only now is torch imported
        sys.stdout.flush()
    except Error as error:
        print(f"gemma3n: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `gemma3n generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk under stdout
        print(f"gemma3n: error: {error}", file=sys.stderr)
        return 1
    return 0
