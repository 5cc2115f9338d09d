"""`gemma3n rerank`."""

import json
from argparse import Namespace

from ...runtime.retrieval import rerank
from .common import load_model, note_unread_stdin, numbered_texts


def run(args: Namespace) -> None:
    numbers, texts = zip(*numbered_texts(args, "document to score"), strict=True)
    lm = load_model(args)
    scores = rerank(lm.runtime, args.query, texts, args.truncate, numbers)
    scored = zip(numbers, texts, scores, strict=True)
    for number, text, score in sorted(scored, key=lambda each: -each[2])[: args.top]:
        print(json.dumps({"line": number, "text": text, "score": score}))
    if args.texts or args.files:
        note_unread_stdin("to score its lines, give no document and no file", *args.files)
