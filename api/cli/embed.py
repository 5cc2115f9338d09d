import json
from argparse import Namespace

from ...errors import InvalidArgument
from ...text.special import encode_prompt
from .common import load_model, note_unread_stdin, read_input

_TEXTS_AT_ONCE = 64


def run(args: Namespace) -> None:
    if args.texts and args.files:
        raise InvalidArgument("give the texts as arguments or with -f, not both")
    texts = args.texts or read_input(args.files, "text").split("\n")
    if not (numbered := [(number, text) for number, text in enumerate(texts, 1) if text.strip()]):
        raise InvalidArgument("there is no text to embed")
    lm = load_model(args)
    encoded = [encode_prompt(lm.tokenizer, text, args.special) for _, text in numbered]
    limit = lm.model.config.context_length
    for (number, _), ids in zip(numbered, encoded, strict=True):  # before any output
        if len(ids) > limit:
            raise InvalidArgument(f"text {number} has {len(ids)} tokens, but the context holds {limit}")
    for start in range(0, len(numbered), _TEXTS_AT_ONCE):
        vectors = lm.embed(encoded[start : start + _TEXTS_AT_ONCE], args.pooling, normalize=args.normalize)
        for (number, text), vector in zip(numbered[start:], vectors, strict=False):
            print(json.dumps({"line": number, "text": text, "embedding": vector.tolist()}), flush=True)
    if args.texts or args.files:
        note_unread_stdin("to embed its lines, give no text and no file", *args.files)
