"""Measures gemma3n and a peer in turn, on the same model and threads: llama.cpp for a GGUF, transformers for a folder.

    pip install ".[llama-cpp,test]"
    python scripts/make_random_gguf.py /tmp/e2b-q4_k_m.gguf
    python scripts/benchmark.py /tmp/e2b-q4_k_m.gguf

Each run is a fresh process, and each figure is the median of the rounds. Keep the machine otherwise idle.
"""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from statistics import median

import numpy as np

PROMPT_TOKENS = 512
NEW_TOKENS = 128
SEQUENCES = 16
SHORT_PROMPT = 16
LONG_PROMPT = 4096
PREFILL = "Prefill, 512 tokens (tokens/s)"
DECODE = "Decode (tokens/s)"
MEMORY = "Peak RSS (GB)"
BATCHED = "Decode, 16 sequences (tokens/s)"
DRAFTS = "A step of 4 tokens, as for drafts (steps of one)"
CROWDED = "Decode beside a busy process (share of idle)"
FIRST_TOKEN = "First token from process start (s)"
GOALS = {  # each in Q4_K_M
    "e2b": {
        PREFILL: "4x",
        DECODE: "1.6x",
        MEMORY: "0.6x",
        BATCHED: "2.5x",
        DRAFTS: "1.5",
        CROWDED: "0.45",
        FIRST_TOKEN: "3",
    },
    "gemma4-e2b": {PREFILL: "3x", DECODE: "1.3x", MEMORY: "1x"},
    "granite": {PREFILL: "1.5x", DECODE: "1.1x", MEMORY: "1x"},
}

# decode(tokens, seqs, positions, wanted): runs one batch, and computes logits for the wanted tokens.
Decode = Callable[[list[int], list[int], list[int], list[bool]], object]
NewContext = Callable[[int, int], Decode]  # (cells per sequence, sequences)


def open_gemma3n(path: str, threads: int) -> tuple[NewContext, int]:
    import torch

    import gemma3n

    torch.set_num_threads(threads)
    lm = gemma3n.load(path, "cpu")

    def new_context(cells: int, sequences: int) -> Decode:
        context = lm.context(cells * sequences, keep_window=False)
        return lambda tokens, seqs, positions, wanted: context.decode(
            gemma3n.Batch(tokens, seqs, positions=positions, logits=wanted)
        )

    return new_context, lm.model.config.vocab_size


def open_llama_cpp(path: str, threads: int) -> tuple[NewContext, int]:
    """Through the C interface with its default settings, so that no Python of the binding is timed."""
    import llama_cpp as lib

    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(path.encode(), lib.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp cannot load {path}")
    contexts: list[object] = []

    def new_context(cells: int, sequences: int) -> Decode:
        while contexts:
            lib.llama_free(contexts.pop())
        settings = lib.llama_context_default_params()
        settings.n_ctx = settings.n_batch = cells * sequences
        settings.n_seq_max = sequences
        settings.swa_full = False
        settings.n_threads = settings.n_threads_batch = threads
        contexts.append(lib.llama_init_from_model(model, settings))
        batch = lib.llama_batch_init(cells * sequences, 0, 1)

        def decode(tokens: list[int], seqs: list[int], positions: list[int], wanted: list[bool]) -> object:
            batch.n_tokens = len(tokens)
            for i, (token, seq, position) in enumerate(zip(tokens, seqs, positions, strict=True)):
                batch.token[i] = token
                batch.pos[i] = position
                batch.n_seq_id[i] = 1
                batch.seq_id[i][0] = seq
                batch.logits[i] = wanted[i]
            status = lib.llama_decode(contexts[0], batch)
            if status:
                sys.exit(f"llama_decode failed with status {status}")
            return lib.llama_get_logits(contexts[0])

        return decode

    return new_context, lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))


def open_transformers(path: str, threads: int) -> tuple[NewContext, int]:
    """In bfloat16, and for one sequence only."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)

    def new_context(cells: int, sequences: int) -> Decode:
        cache = transformers.DynamicCache(config=model.config)
        return torch.inference_mode()(
            lambda tokens, *_: model(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)
        )

    return new_context, model.config.vocab_size


RUNTIMES = {"gemma3n": open_gemma3n, "llama.cpp": open_llama_cpp, "transformers": open_transformers}


@contextmanager
def busy_processes(threads: int) -> Iterator[None]:
    """One more than there are idle cores, so that one must share a core with the measured threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ExitStack() as stack:
        for _ in range(max(0, cores - threads) + 1):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def measure(runtime: str, path: str, threads: int, long: bool, brief: bool) -> dict[str, float]:
    new_context, vocabulary = RUNTIMES[runtime](path, threads)
    random = np.random.default_rng(0)

    def stepper(cells: int, sequences: int = 1) -> Callable[..., float]:
        """A function that appends tokens to each sequence of a new context, and returns the seconds that took."""
        decode = new_context(cells, sequences)
        positions = count()

        def step(length: int, every_logit: bool = False) -> float:
            seqs = [seq for seq in range(sequences) for _ in range(length)]
            wanted = ([every_logit] * (length - 1) + [True]) * sequences
            batch = random.integers(vocabulary, size=len(seqs)).tolist(), seqs, [*islice(positions, length)] * sequences
            started = time.perf_counter()
            decode(*batch, wanted)
            return time.perf_counter() - started

        return step

    def rates(prompt: int, steps: int, sequences: int = 1) -> tuple[float, float]:
        step = stepper(prompt + steps, sequences)
        return prompt * sequences / step(prompt), steps * sequences / sum(step(1) for _ in range(steps))

    is_gguf = os.path.isfile(path)
    rates(8, 2)  # pages the weights in
    prefill, decode = rates(PROMPT_TOKENS, NEW_TOKENS if is_gguf else NEW_TOKENS // 4)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures = {PREFILL: prefill, DECODE: decode, MEMORY: peak / 1e9}
    if brief or not is_gguf:
        return figures
    figures[BATCHED] = rates(SHORT_PROMPT, 24, SEQUENCES)[1]
    step = stepper(256)
    figures[DRAFTS] = median(step(4, every_logit=True) / step(1) for _ in range(15))
    idle = sum(step(1) for _ in range(24))
    with busy_processes(threads):
        figures[CROWDED] = idle / sum(step(1) for _ in range(24))
    if long:
        figures["Decode after 4,096 tokens (tokens/s)"] = rates(LONG_PROMPT, NEW_TOKENS)[1]
    return figures


def seconds_to_first_token(path: str, threads: int) -> float:
    """From the start of a `gemma3n generate` process to its first output."""
    command = [sys.executable, "-P", "-m", "gemma3n", "generate", "Why is the sky blue?", "-n", "1", "--ignore-eos"]
    started = time.perf_counter()
    with subprocess.Popen(
        [*command, "-m", path, "-t", str(threads), "--device=cpu"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        assert run.stdout is not None
        run.stdout.read(1)
        elapsed = time.perf_counter() - started
        problems = run.communicate()[1]
    if run.returncode:
        sys.exit(problems.decode())
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, help="default: torch's choice, which is one for each core")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", action="store_true", help="also decode after a context of 4,096 tokens")
    parser.add_argument("--brief", action="store_true", help="only prefill, decode and memory")
    parser.add_argument("--goals", choices=GOALS, default="e2b", help="the model whose goals to show")
    parser.add_argument("--worker", choices=RUNTIMES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.worker, args.model, args.threads, args.long, args.brief)))
        return

    import torch

    from gemma3n.kernels.cpu import extension

    args.threads = args.threads or torch.get_num_threads()
    peer = "llama.cpp" if os.path.isfile(args.model) else "transformers"
    print(f"gemma3n's kernels: {extension.active}", file=sys.stderr)
    if peer == "llama.cpp":  # a build without the CPU's vector instructions is no baseline
        print(f"llama.cpp: {importlib.import_module('llama_cpp').llama_print_system_info().decode()}", file=sys.stderr)
    commands = {name: [*sys.argv, "--worker", name] for name in ("gemma3n", peer)}
    commands["ceilings"] = [os.path.join(os.path.dirname(__file__), "ceilings.py"), args.model]
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    first_token = []
    for _ in range(args.rounds):
        for name, command in commands.items():
            worker = subprocess.run(
                [sys.executable, *command, f"--threads={args.threads}"], capture_output=True, text=True
            )
            if worker.returncode:
                sys.exit(f"{name} failed:\n{worker.stderr[-2000:]}")
            rounds[name].append(json.loads(worker.stdout))
            print(name, {key: round(value, 2) for key, value in rounds[name][-1].items()}, file=sys.stderr)
        first_token.append(seconds_to_first_token(args.model, args.threads))
    ours, theirs, limits = ({key: median(run[key] for run in runs) for key in runs[0]} for runs in rounds.values())

    goals = GOALS[args.goals]
    title = f"{os.path.basename(args.model)}, {args.threads} threads"
    print(f"| {title} | gemma3n | {peer} | Ratio | Goal for {args.goals} |\n|---|---|---|---|---|")
    for key in ours:
        print(
            f"| {key} | {ours[key]:.3g} | {theirs[key]:.3g} | {ours[key] / theirs[key]:.2f}x | {goals.get(key, '')} |"
        )
    print(f"| {FIRST_TOKEN} | {median(first_token):.2g} | | | {goals.get(FIRST_TOKEN, '')} |\n")
    for rate, work, ceiling in ((DECODE, "GB a decoded token", "GB/s"), (PREFILL, "GOP a prefilled token", "GOP/s")):
        share = ours[rate] * limits[work] / limits[ceiling]
        print(f"At {limits[work]:.2f} {work}, gemma3n reaches {share:.0%} of {limits[ceiling]:.0f} {ceiling}.")


if __name__ == "__main__":
    main()
