"""Trains the demo model that ships in the package: a very small Gemma 3n, on Shakespeare.

    python scripts/train_demo.py shakespeare.txt api/top_level/demo.gguf

The text is "tinyshakespeare", public-domain plays assembled for Andrej Karpathy's char-rnn. Half of the examples are
the plays as printed. The other half are the same speeches as chat turns, so that the model also answers and stops.
"""

import argparse
import io
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import NormalDist
from typing import Any

import sentencepiece
import torch

from gemma3n.convert import Selection, Stored
from gemma3n.convert.gguf.config import config_metadata, gguf_layout
from gemma3n.convert.gguf.tokenizer import gemma_vocabulary_metadata
from gemma3n.convert.gguf.write import write_gguf
from gemma3n.convert.output import OutputTensor
from gemma3n.files.reading import read_text
from gemma3n.model import Gemma3n, Gemma3nConfig
from gemma3n.text import ChatTemplate, Tokenizer
from gemma3n.text.backends.sentencepiece_backend import SentencePieceBackend, read_vocabulary
from gemma3n.text.vocabulary import Vocabulary

CONFIG = Gemma3nConfig(
    vocab_size=1024,
    hidden_size=128,
    ffn_widths=(384,) * 6,
    heads=4,
    kv_heads=2,
    head_dim=32,
    context_length=4096,
    sliding=(True, True, True, False, True, False),
    window=64,
    logit_cap=30.0,
    shared_kv_layers=2,
    sparsity_quantiles=(NormalDist().inv_cdf(0.95),) * 2 + (None,) * 4,
    streams=4,
    laurel_rank=32,
    per_layer_size=32,
    per_layer_vocab_size=1024,
)
TOKENS_PER_STEP = 4096
SHORT_EXAMPLE = 128
LONG_EVERY = 16  # one step in this many is a single example of the whole context length


def train_vocabulary(speeches: list[str]) -> Vocabulary:
    model = io.BytesIO()
    special: dict[str, Any] = {}
    for token, name in enumerate(["pad", "eos", "bos", "unk"]):
        special |= {f"{name}_id": token, f"{name}_piece": f"<{name}>"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for speech in speeches for line in speech.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=CONFIG.vocab_size,
        **special,
        control_symbols=["<start_of_turn>", "<end_of_turn>"],
        user_defined_symbols=["\n", "\n\n"],
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return read_vocabulary(model.getvalue())


def examples(speeches: list[str], tokenizer: Tokenizer, length: int, rng: random.Random) -> Iterator[list[int]]:
    """Endless runs of `length` + 1 tokens, each from the start of a speech."""
    template = ChatTemplate.find("gemma")
    while True:
        start = rng.randrange(len(speeches))
        scene = [speeches[(start + i) % len(speeches)] for i in range(length // 8)]
        if rng.random() < 0.5:
            ids = tokenizer.encode("\n\n".join(scene))
        else:
            # Users don't write a speaker's name above their lines.
            turns = [("assistant", s) if i % 2 else ("user", s.partition("\n")[2]) for i, s in enumerate(scene)]
            ids = template.encode([{"role": role, "content": text} for role, text in turns], tokenizer)
        if len(ids) > length:
            yield ids[: length + 1]


def train(model: Gemma3n, speeches: list[str], tokenizer: Tokenizer, steps: int, rng: random.Random) -> None:
    held_out = len(speeches) // 20
    short, long = (examples(speeches[:-held_out], tokenizer, n, rng) for n in (SHORT_EXAMPLE, CONFIG.context_length))
    unseen = examples(speeches[-held_out:], tokenizer, 256, rng)
    validation = torch.tensor([next(unseen) for _ in range(32)])
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.5},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 40, 0.51 + 0.49 * math.cos(math.pi * step / steps))
    )
    started = time.monotonic()
    for step in range(1, steps + 1):
        rows = [next(short) for _ in range(TOKENS_PER_STEP // SHORT_EXAMPLE)] if step % LONG_EVERY else [next(long)]
        loss = model.loss(torch.tensor(rows))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == steps:
            with torch.no_grad():
                unseen_loss = model.loss(validation).item()
            elapsed = time.monotonic() - started
            print(f"step {step}: loss {loss.item():.3f}, held out {unseen_loss:.3f}, {elapsed:.0f} s", flush=True)


def save(model: Gemma3n, vocabulary: Vocabulary, path: Path) -> None:
    weights = model.state_dict()
    tensors = {}
    for name, (shape, parts) in gguf_layout(CONFIG).items():
        kind = "Q8_0" if len(shape) > 1 and min(shape[-2:]) >= 32 else "F32"
        tensors[name] = OutputTensor(shape, kind, [Selection(part, Stored(weights[part])) for part in parts])
    about = {
        "general.name": "gemma3n demo",
        "general.sampling.temp": 0.7,
        "tokenizer.chat_template": ChatTemplate.find("gemma").source,
    }
    write_gguf(path, config_metadata(CONFIG) | gemma_vocabulary_metadata(vocabulary) | about, tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="plays, with a blank line between speeches")
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=400, help="held-out loss rises with many more")
    args = parser.parse_args()

    torch.manual_seed(0)
    speeches = [speech.strip() for speech in read_text(args.text).split("\n\n") if "\n" in speech.strip()]
    vocabulary = train_vocabulary(speeches)
    backend = SentencePieceBackend.from_vocabulary(vocabulary, adds_space=False)
    tokenizer = Tokenizer(backend, backend.controls["<bos>"], [backend.controls["<eos>"]], adds_bos=True)
    model = Gemma3n(CONFIG)
    train(model, speeches, tokenizer, args.steps, random.Random(0))
    save(model, vocabulary, args.output)


if __name__ == "__main__":
    main()
