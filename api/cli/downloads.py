"""`list` and `rm`."""

from argparse import Namespace

from ...convert import downloads, remove_download
from ...kernels.devices import readable_size
from .common import note


def run(args: Namespace) -> None:
    if args.command == "rm":
        for name in args.names:
            print(f"Removed {name} ({readable_size(remove_download(name))})")
    elif found := downloads():
        width = max(len(each.name) for each in found)
        print("\n".join(f"{each.name:<{width}}  {each.kind:<6}  {readable_size(each.size):>9}" for each in found))
    else:
        note("No model has been downloaded yet.")
