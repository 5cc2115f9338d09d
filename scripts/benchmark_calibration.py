"""Compares calibrated GGUFs with llama.cpp's, which get an importance matrix from the same text.

    python scripts/benchmark_calibration.py HuggingFaceTB/SmolLM2-135M-Instruct plays.txt /tmp/smol

All files are judged on another kind of text, Python's documentation, by this package and by llama.cpp. It needs
llama-imatrix, llama-quantize and llama-perplexity on the PATH. A second run reuses the files in the folder.
"""

import argparse
import re
import subprocess
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch

import gemma3n
from gemma3n.api.comparison import compare
from gemma3n.api.measure import chunks

MIXES = ("Q4_0", "Q4_K_M", "Q3_K_M")
CALIBRATION_TOKENS = 8192
CHUNK = 512
JUDGED_CHUNKS = 8


def llama(program: str, *arguments: object) -> str:
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"llama-{program} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def their_files(reference: Path, text: Path, threads: int) -> dict[str, Path]:
    imatrix = reference.with_name("imatrix.gguf")
    if not imatrix.exists():
        llama("imatrix", "-m", reference, "-f", text, "-o", imatrix, "-c", CHUNK, "-t", threads, "--no-ppl")
    files = {mix: reference.with_name(f"llama-{mix}.gguf") for mix in MIXES}
    for mix, path in files.items():
        if not path.exists():
            llama("quantize", "--imatrix", imatrix, reference, path, mix, threads)
    return files


def our_files(reference: Path, text: Path, judged: Path, size: int) -> dict[str, Path]:
    """Each mix, and under "size" the file that chooses its own types."""
    folder = reference.with_name("ours")
    if not folder.exists():
        started = time.perf_counter()
        short = judged.read_text()[:1000]  # for the card, which is not read here
        gemma3n.convert_model(reference, folder, publish=MIXES, size=size, calibrate=text, evaluate=[{"text": short}])
        print(f"Calibrating all four took {time.perf_counter() - started:.0f} s", flush=True)
    return {mix: next(folder.glob(f"*-{mix}.gguf")) for mix in MIXES} | {"size": next(folder.glob("*_MIX.gguf"))}


def their_divergences(reference: Path, files: list[Path], judged: Path, threads: int) -> list[float]:
    """llama.cpp scores only the second half of each chunk."""
    logits = reference.with_name("logits.bin")
    common = ("-c", CHUNK, "-b", CHUNK, "-t", threads, "--kl-divergence-base", logits)
    llama("perplexity", "-m", reference, "-f", judged, "--chunks", JUDGED_CHUNKS, *common)
    reports = [llama("perplexity", "-m", path, "--kl-divergence", *common) for path in files]
    return [float(re.findall(r"Mean +KLD: +([\d.]+)", report)[0]) for report in reports]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="to calibrate with; its first 8,192 tokens are used")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    threads = torch.get_num_threads()

    reference = args.folder / "model.gguf"
    if not reference.exists():
        gemma3n.convert_model(args.model, reference)
    lm = gemma3n.load(reference, device="cpu")
    text = args.folder / "calibration.txt"
    text.write_text(lm.tokenizer.decode(lm.tokenizer.encode(args.text.read_text(), bos=False)[:CALIBRATION_TOKENS]))
    judged = args.folder / "judged.txt"
    judged.write_text(" ".join(word for name in ("objects", "execmodel", "types") for word in topics[name].split()))

    theirs = their_files(reference, text, threads)
    ours = our_files(reference, text, judged, theirs["Q4_K_M"].stat().st_size)
    files = [*theirs.values(), *ours.values()]
    models = [gemma3n.load(path, device="cpu") for path in files]
    results = dict(zip(files, compare(lm, models, chunks(lm, judged.read_text(), CHUNK)[:JUDGED_CHUNKS]), strict=True))
    by_llama = dict(zip(files, their_divergences(reference, files, judged, threads), strict=True))

    def cells(path: Path) -> str:
        result = results[path]
        return f"{path.stat().st_size / 1e6:.1f} MB | {result.kl_divergence:.4f} ± {result.kl_divergence_error:.4f}"

    print("| Type | llama.cpp's size | Its KL | Our size | Our KL | Ratio | The same by llama-perplexity |")
    for label, path in ours.items():
        peer = theirs.get(label, theirs["Q4_K_M"])
        ratio = results[path].kl_divergence / results[peer].kl_divergence
        their_measure = f"{by_llama[path]:.4f} / {by_llama[peer]:.4f} = {by_llama[path] / by_llama[peer]:.2f}"
        print(f"| {label} | {cells(peer)} | {cells(path)} | {ratio:.2f} | {their_measure} |")


if __name__ == "__main__":
    main()
