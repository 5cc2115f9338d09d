"""Loads a server of its own on loopback: many clients, some of which hang up, and a cache too small for them all.

    pip install ".[serve,test]"
    python scripts/benchmark_server.py -m demo

It fails unless every other request is answered in full, no cell of the cache is lost, and memory stays flat.
"""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

LEAVING_SHARE = 10  # one client in this many hangs up
MEMORY_GROWTH = 1.05  # the most that the second half of the requests may add
PREFIXES = 4
PREFIX_TOKENS = 64
OWN_TOKENS = (8, 64)
NEW_TOKENS = (8, 48)


class Answered(NamedTuple):
    first_token: float
    seconds: float
    tokens: int


@contextmanager
def server(*flags: str) -> Iterator[tuple[subprocess.Popen, int]]:
    """A `gemma3n serve` process, and its port."""
    command = [sys.executable, "-P", "-m", "gemma3n", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor() as reader:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                ready = re.search(r"Serving .*:(\d+)/v1", line)
                if ready:
                    break
                sys.stderr.write(line)
            else:
                raise RuntimeError("the server did not start")
            reader.submit(sys.stderr.writelines, process.stderr)
            yield process, int(ready[1])
        finally:
            process.kill()


def metrics(port: int) -> dict[str, float]:
    """By name, followed by the values of any labels."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([s.name.removeprefix("gemma3n_"), *s.labels.values()]): s.value for s in samples}


def ask(port: int, prompt: list[int], tokens: int, leave_after: int | None = None) -> Answered | None:
    """Streams a completion. With `leave_after`, it hangs up after that many chunks."""
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    chunks: list[bytes] = []
    started = time.perf_counter()
    times = []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream_options": {"include_usage": True}}))
        with connection.getresponse() as response:
            while len(chunks) != leave_after and (line := response.readline()):
                if line.strip():
                    times.append(time.perf_counter() - started)
                    chunks.append(line.strip().removeprefix(b"data: "))
    if leave_after is not None:
        return None
    if chunks[-1] != b"[DONE]" or json.loads(chunks[-2])["usage"]["completion_tokens"] != tokens:
        raise RuntimeError(f"a request was not answered in full: {chunks[-2:]}")
    return Answered(times[0], times[-1], tokens)


def client_request(port: int, number: int) -> Answered | None:
    shared = random.Random(number % PREFIXES)
    own = random.Random(PREFIXES + number)
    prompt = shared.choices(range(10, 300), k=PREFIX_TOKENS) + own.choices(range(10, 300), k=own.randint(*OWN_TOKENS))
    return ask(port, prompt, own.randint(*NEW_TOKENS), None if number % LEAVING_SHARE else own.choice([0, 0, 1, 4]))


def lost_cells(port: int, capacity: int) -> float:
    """A prompt that needs every cell can only run if none is lost. It then holds them all, and nothing else does."""
    ask(port, [5] * capacity, 1)
    idle = metrics(port)
    return abs(idle["cache_cells full"] - capacity) + idle["queue_length"] + idle["sequences running"]


def run(port: int, clients: int, requests: int, capacity: int) -> dict[str, float]:
    answers = []
    memory = []
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        for number, answer in enumerate(pool.map(client_request, [port] * requests, range(requests)), 1):
            answers += [answer] if answer else []
            if number in (requests // 2, requests):
                memory.append(metrics(port).get("process_resident_memory_bytes", np.nan))  # only Linux reports it
    elapsed = time.perf_counter() - started
    counted = metrics(port)
    first_tokens, seconds, tokens = zip(*answers, strict=True)
    figures = {
        "Answered": len(answers),
        "Requests a second": len(answers) / elapsed,
        "Tokens a second": sum(tokens) / elapsed,
        "Share of prompt tokens found in the cache": counted["cached_tokens_total"] / counted["prompt_tokens_total"],
    }
    for name, values in (("First token", first_tokens), ("Whole answer", seconds)):
        figures |= {f"{name}, {percent}th percentile (s)": np.percentile(values, percent) for percent in (50, 99)}
    figures |= {"Memory halfway (MB)": memory[0] / 1e6, "Memory at the end (MB)": memory[1] / 1e6}
    figures["Cells lost"] = lost_cells(port, capacity)
    if figures["Cells lost"] or memory[1] > MEMORY_GROWTH * memory[0]:
        raise RuntimeError(f"the server leaks: {figures}")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default="demo")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--capacity", type=int, default=1024, help="at most the model's context length")
    args = parser.parse_args()
    with server("-m", args.model, "--capacity", str(args.capacity)) as (_, port):
        figures = run(port, args.clients, args.requests, args.capacity)
    print("\n".join(f"| {name} | {value:.4g} |" for name, value in figures.items()))


if __name__ == "__main__":
    main()
