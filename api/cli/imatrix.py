"""`gemma3n imatrix`."""

from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

from ...convert import Collector, Destination
from ...errors import InvalidArgument
from .. import measure
from .common import load_model, read_input


def run(args: Namespace) -> None:
    destination = Destination(args.output, args.force)
    if not destination.is_gguf:
        raise InvalidArgument(f"an importance matrix is a GGUF file, so {args.output} must end in .gguf")
    destination.check([destination.path.name])
    text = read_input(args.files, "text").rstrip("\n")
    lm = load_model(args)
    destination.check([destination.path.name], lm.runtime.origin.files)
    chunks = measure.chunks(lm, text, args.context)[: args.chunks]
    collector = Collector()
    with collector.watching(lm.model):
        perplexity, tokens = measure.perplexity(lm, tqdm(chunks, unit="chunk", leave=False, disable=None))
    source = ", ".join(Path(file).name for file in args.files) or "-"
    file = collector.file(destination.path.name, source, len(chunks), args.context)
    destination.write([file], lm.runtime.origin.files)
    print(f"Wrote {destination.path}: {tokens} tokens, with perplexity {perplexity:.4f}")
