"""The texts that a conversion calibrates with: the user's, and as many that the model writes itself.

A user's text is of one or two kinds, and rounding that is fitted to it alone is much worse on others.
What the model writes from random first tokens is about as varied as what it was trained on.
"""

from dataclasses import replace
from functools import partial
from textwrap import wrap

import numpy as np

from ..convert import CalibrationTexts, Checkpoint, Placement, model_name
from ..engine.options import Options
from ..errors import InvalidArgument
from ..errors.checks import check_int
from ..model import Backbone
from ..model.config import Purpose
from ..runtime import Runtime
from ..text.prompt import Prompt
from ..text.reader import PromptReader
from .tuning.data import Data, read_records
from .tuning.examples import tokenize
from .tuning.records import Record

USUAL_TOKENS = 8192
LEAST_TOKENS = 512
_MEASURED = 4096  # tokens, for a model card
_LONGEST_CONVERSATION = 1024  # tokens. The backward pass needs memory in step with it
_WRITTEN_LENGTH = 256  # tokens
_WRITTEN_AT_ONCE = 32  # texts
_SOURCE_LENGTH = 600  # characters, for an encoder-decoder


def calibration_texts(checkpoint: Checkpoint, data: Data | None, tokens: int | None) -> CalibrationTexts | None:
    """tokens: about how many to take from the data."""
    if data is None:
        if tokens is not None:
            raise InvalidArgument("calibration_tokens needs a text: pass --calibrate (in Python, calibrate=)")
        return None
    return _calibration_of(checkpoint, _read_texts(checkpoint, data), tokens)


def release_texts(
    checkpoint: Checkpoint, data: Data | None, tokens: int | None, evaluated: Data | None
) -> tuple[CalibrationTexts | None, list[list[int]]]:
    """Those to calibrate with, and those to measure on. Without `evaluated`, about a fifth of the data is held out."""
    config = checkpoint.config
    if evaluated is not None:
        config.require_causal_lm("be measured on a text")
        return calibration_texts(checkpoint, data, tokens), _spread(_read_texts(checkpoint, evaluated), _MEASURED)
    if config.purpose is not Purpose.GENERATE:
        return calibration_texts(checkpoint, data, tokens), []
    if data is None:
        raise InvalidArgument("a model card needs a text to measure on: pass --calibrate or --evaluate")
    texts = _read_texts(checkpoint, data)
    held_out = _spread(texts, min(_MEASURED, sum(map(len, texts)) // 5))
    others = [text for text in texts if text not in held_out]
    if sum(map(len, others)) < LEAST_TOKENS <= sum(map(len, texts)):
        raise InvalidArgument("the text is too short to hold a part of it out for the card. Give more, or --evaluate")
    return _calibration_of(checkpoint, others, tokens), held_out


def _calibration_of(checkpoint: Checkpoint, texts: list[list[int]], tokens: int | None) -> CalibrationTexts:
    limit = USUAL_TOKENS if tokens is None else check_int("calibration_tokens", tokens, LEAST_TOKENS)
    given = _spread(texts, limit)
    count = sum(map(len, given))
    if count < LEAST_TOKENS:
        raise InvalidArgument(
            f"the text to calibrate with has only {count} tokens. It needs at least {LEAST_TOKENS}, "
            f"and is best with {USUAL_TOKENS}, which are about 35 kB"
        )
    least_written = min(4 * checkpoint.config.hidden_size, limit)  # a wide model makes up for a short text
    return CalibrationTexts(given, partial(_written_texts, max(count, least_written)))


def _read_texts(checkpoint: Checkpoint, data: Data) -> list[list[int]]:
    """Plain text in pieces, and conversations as the chat template lays them out."""
    config = checkpoint.config
    config.require_generation("be calibrated")
    reader = PromptReader(
        model_name(checkpoint.path),
        config.vocab_size,
        config.hidden_size,
        checkpoint.tokenizer,
        checkpoint.chat_template,
        source_ending=config.source_ending,
    )
    records = read_records(data)
    if config.source_ending:
        records = [pair for record in records for pair in _as_pairs(record)]
    examples = tokenize(records, reader, max_length=None, special=True)
    return [example.ids[: min(_LONGEST_CONVERSATION, config.context_length)].tolist() for example in examples]


def _spread(texts: list[list[int]], tokens: int) -> list[list[int]]:
    """The texts, or a sample from all over them that just reaches so many tokens."""
    order = np.random.default_rng(0).permutation(len(texts))
    totals = np.cumsum([len(texts[index]) for index in order])
    return [texts[index] for index in sorted(order[: np.searchsorted(totals, tokens) + 1])]


def _as_pairs(record: Record) -> list[Record]:
    """For an encoder-decoder, each piece of a plain text is the source of the next."""
    if not isinstance(record.content, str):
        return [record]
    pieces = wrap(record.content, _SOURCE_LENGTH)
    return [
        Record(record.where, [{"role": "user", "content": source}, {"role": "assistant", "content": target}])
        for source, target in zip(pieces[::2], [*pieces[1::2], *pieces[-1:]], strict=False)
    ]


def _written_texts(tokens: int, checkpoint: Checkpoint, model: Backbone) -> list[list[int]]:
    """An encoder-decoder writes none, because it would need sources to write from."""
    from tqdm import tqdm

    if checkpoint.config.source_ending:
        return []
    length = min(_WRITTEN_LENGTH, checkpoint.config.context_length)
    plain = replace(checkpoint, sampling={}, options={})
    runtime = Runtime(plain, Placement(model.device), _WRITTEN_AT_ONCE * length, model=model)
    engine = runtime.engine()
    start = runtime.tokenizer.encode("")  # the BOS, if the model has one
    # Most vocabularies begin with markers and single bytes, and then have their commonest pieces.
    size = engine.sampled_vocab_size
    firsts = np.random.default_rng(0).integers(size // 64, size // 4 + 1, -(-tokens // length)).tolist()
    texts = []
    for done in tqdm(range(0, len(firsts), _WRITTEN_AT_ONCE), "Writing", unit="batch", leave=False, disable=None):
        prompts = [Prompt([*start, first]) for first in firsts[done : done + _WRITTEN_AT_ONCE]]
        options = Options(max_tokens=length - len(start) - 1, top_p=1.0, ignore_eos=True, seed=done)
        results = engine.generate(prompts, options)
        texts += [prompt.ids + result.tokens for prompt, result in zip(prompts, results, strict=True)]
    runtime.engines.clear()
    return texts
