import json
from argparse import Namespace

from ...engine.retrieval import ranking_prompts
from .common import load_model, note_unread_stdin, numbered_texts


def run(args: Namespace) -> None:
    numbers, texts = zip(*numbered_texts(args, "document to score"), strict=True)
    lm = load_model(args)
    prompts = ranking_prompts(lm._engine(), lm._reader, lm._origin.recipe, args.query, texts, args.truncate, numbers)
    scores = [lm._origin.recipe.score(logit.item()) for logit in lm._engine().embed(prompts, "cls", normalize=False)]
    scored = zip(numbers, texts, scores, strict=True)
    for number, text, score in sorted(scored, key=lambda each: -each[2])[: args.top]:
        print(json.dumps({"line": number, "text": text, "score": score}))
    if args.texts or args.files:
        note_unread_stdin("to score its lines, give no document and no file", *args.files)
