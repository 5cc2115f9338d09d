"""Every command's flags. Nothing here imports torch."""

import argparse
import os
import re
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from ....engine.options import ALIASES, DECLARATIONS, Options
from . import adapters as adapter_flags
from .repeats import Pairs, Parser, Switch
from .values import json_object, key_and_value, medium, numbers, pattern_and_type, positive, token_and_bias

DEFAULT_MODEL = "unsloth/gemma-3n-E2B-it-GGUF:Q4_K_M"
_SOURCES = 'a GGUF file, a Hugging Face folder, "owner/repo[:QUANT]", "e2b", "e4b" or "demo"'
_DEFAULTS = Options()
_MODEL_HELP = f"{_SOURCES} (default: Gemma 3n E2B, a 3.0 GB download)"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    root = _parser()
    args, extra = root.parse_known_args(argv)
    first = args.prompt if args.command == "generate" else None
    if first and args.model is DEFAULT_MODEL and _names_model(first, is_followed=bool(extra)):
        root.exit(2, f"gemma3n generate: error: -m is missing before {first} (a model goes after -m)\n")
    if args.command == "compare" and not args.files and args.b[-1].endswith((".txt", ".md")):
        extra.append(args.b[-1])  # taken as a model, it would leave the command waiting for a text on stdin
    if extra:  # argparse would show only the root's usage, which has none of the command's flags
        forms = {"model": "a model goes after -m", "files": "a file goes after -f", "prompt": "a prompt goes in quotes"}
        hints = [hint for name, hint in forms.items() if name in args and not extra[0].startswith("-")]
        advice = "; ".join([*hints, f"see `gemma3n {args.command} --help`"])
        root.exit(2, f"gemma3n {args.command}: error: unrecognized arguments: {' '.join(extra)} ({advice})\n")
    return args


def _names_model(word: str, is_followed: bool) -> bool:
    """Whether a positional argument names a model. Taken as the prompt, it would start the default model's download."""
    if word.lower().endswith(".gguf") and (os.path.exists(os.path.expanduser(word)) or word.split() == [word]):
        return True
    is_name = re.fullmatch(r"demo|[\w.~-]*[/:]\S+", word) or os.path.isdir(word)
    return word in ("e2b", "e4b") or (is_followed and bool(is_name))


def _parser() -> argparse.ArgumentParser:
    root = Parser(prog="gemma3n", description="Run Gemma and other models from GGUF or Hugging Face weights.")
    root.add_argument("--version", action="version", version=f"gemma3n {version('gemma3n-torch')}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # Without abbreviations, a new flag can never break a script.
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )

    generate = command("generate", "answer or complete one prompt")
    generate.add_argument("prompt", nargs="?", help="the prompt (default: read from stdin)")
    _add_files(generate, "read the prompt, or the rest of it, from this file")
    _add_parts(generate, "put {} before the prompt")
    generate.add_argument("--raw", action="store_true", help="complete the text without the chat template")
    _add_special(generate, "with --raw, read markers like <bos> as tokens")
    generate.add_argument("--json", action="store_true", help="print each result as one line of JSON")
    generate.add_argument("--samples", type=positive, metavar="N", help="generate N results, which share the prompt")
    generate.add_argument(
        "--top-logprobs", type=int, metavar="N", help="with --json, the N likeliest ids at each token"
    )
    generate.add_argument("--beams", type=positive, metavar="N", help=_help("beams"))
    generate.add_argument("--length-penalty", type=float, metavar="X", help=f"{_help('length_penalty')} (default: 1)")
    generate.add_argument("--prompt-cache", metavar="FILE", help="reuse the prompt's keys and values across runs")
    _add_generation(generate)

    chat = command("chat", "talk with a model; Ctrl-C stops a reply and Ctrl-D leaves")
    chat.add_argument("--session", metavar="FILE", help="resume from this file, and save to it after each turn")
    _add_generation(chat)

    _add_server(command("serve", "serve a model through OpenAI's HTTP interface"))
    _add_batch(command("batch", "run a file of prompts or chats; it resumes after a kill"))

    command("list", "show the models that have been downloaded")
    remove = command("rm", "remove a downloaded model")
    remove.add_argument("names", nargs="+", metavar="NAME", help="as `list` shows it; owner/repo removes all of it")
    remove.add_argument(
        "--yes", action="store_true", help="also remove files that other programs downloaded, without asking"
    )

    inspect = command("inspect", "show a model's architecture, tensor types and memory needs")
    source = inspect.add_mutually_exclusive_group()
    source.add_argument("source", nargs="?", metavar="MODEL", help=_MODEL_HELP)
    source.add_argument("-m", "--model", default=DEFAULT_MODEL, help="the same, as a flag")
    _add_revision(inspect)
    inspect.add_argument("-c", "--context", type=positive, default=4096, help="tokens to size the cache for (4096)")
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    perplexity = command("perplexity", "score a text")
    _add_text(perplexity)
    perplexity.add_argument("--json", action="store_true", help="print JSON")
    _add_model(perplexity)
    _add_long_texts(perplexity)

    _add_embedding(command("embed", "print a vector for each text or image, as JSON Lines"))

    rerank = command("rerank", "score documents for a query, best first, as JSON Lines")
    rerank.add_argument("query", metavar="QUERY")
    rerank.add_argument("texts", nargs="*", metavar="DOCUMENT", help="default: each line of stdin")
    _add_files(rerank, "score each line of a file")
    rerank.add_argument("--top", type=positive, metavar="N", help="print only the best N")
    rerank.add_argument("--truncate", action="store_true", help="drop the end of a document that is too long")
    _add_model(rerank, is_required=True)

    doctor = command("doctor", "show the device and versions, and check and time each kernel on this hardware")
    doctor.add_argument("--quick", action="store_true", help="check only small sizes, and time nothing")
    doctor.add_argument("--json", action="store_true", help="print JSON")
    _add_compute(doctor.add_argument_group("device"))

    bench = command("bench", "measure prefill and decode speed")
    bench.add_argument("-p", "--prompt-tokens", type=positive, default=512, metavar="N", help="default: 512")
    bench.add_argument("-n", "--new-tokens", type=positive, default=64, metavar="N", help="default: 64")
    bench.add_argument("--sequences", type=positive, default=1, metavar="N", help="decoded together (1)")
    bench.add_argument("--repeats", type=positive, default=3, metavar="N", help="the median is reported (3)")
    bench.add_argument("--json", action="store_true", help="print JSON")
    _add_model(bench)

    _add_conversion(command("convert", "convert, quantize or slice a model"))

    finetune = command("finetune", "train a LoRA adapter, also on quantized weights")
    adapter_flags.add_training(finetune)
    _add_special(finetune, "read markers like <end_of_turn> in the data as tokens")
    _add_model(finetune, adapters=False)

    imatrix = command("imatrix", "collect an importance matrix from a text, for better quantization")
    _add_text(imatrix)
    imatrix.add_argument("-o", "--output", default="imatrix.gguf", metavar="FILE", help="default: imatrix.gguf")
    imatrix.add_argument("--force", action="store_true", help="replace that file if it exists")
    _add_model(imatrix)

    compare = command("compare", "measure how far models' predictions are from a reference's")
    compare.add_argument("a", metavar="A", help=f"the reference: {_SOURCES}")
    compare.add_argument("b", metavar="B", nargs="+", help="the models to judge")
    _add_text(compare)
    compare.add_argument("--layers", action="store_true", help="also show the error in each layer's output")
    compare.add_argument("--json", action="store_true", help="print JSON")
    _add_compute(compare.add_argument_group("models"))
    return root


def _add_special(command: argparse.ArgumentParser, summary: str) -> None:
    command.add_argument("--special", action=Switch, help=f"{summary} (default: they stay text, with a warning)")


def _add_files(command: argparse.ArgumentParser, summary: str) -> None:
    summary += "; - is stdin, and several are joined"
    command.add_argument("-f", "--file", action="append", dest="files", default=[], metavar="FILE", help=summary)


def _add_parts(command: argparse.ArgumentParser, summary: str) -> None:
    for kind, what in (("image", "an image"), ("audio", "a recording")):
        command.add_argument(
            f"--{kind}",
            type=partial(medium, kind),
            action="append",
            dest="parts",
            default=[],
            metavar="FILE",
            help=f"{summary.format(what)}; may be repeated",
        )


def _add_embedding(command: argparse.ArgumentParser) -> None:
    command.add_argument("texts", nargs="*", metavar="TEXT", help="default: each line of stdin")
    _add_files(command, "embed each line of a file")
    _add_parts(command, "embed {}")
    command.add_argument("--task", metavar="NAME", help="query, document or another that the model has a prompt for")
    command.add_argument("--pooling", choices=["mean", "last", "cls", "none"], help="default: the model's, or mean")
    command.add_argument("--normalize", action=Switch, help="to length 1 (default: as the model says)")
    command.add_argument("--dimensions", type=positive, metavar="N", help="keep only the first N")
    command.add_argument("--truncate", action="store_true", help="drop the end of a text that is too long")
    _add_special(command, "read markers like <bos> as tokens")
    _add_model(command)


def _add_text(command: argparse.ArgumentParser) -> None:
    _add_files(command, "the text (default: read from stdin)")
    command.add_argument("-c", "--context", type=positive, default=512, help="tokens in each chunk (512)")
    command.add_argument("--chunks", type=positive, metavar="N", help="use only the first N chunks")


def _add_conversion(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", metavar="SOURCE", help=_SOURCES)
    command.add_argument("dest", metavar="DEST", help="a file ending in .gguf, or else a Hugging Face folder")
    command.add_argument(
        "--type",
        help="f32, f16 or bf16; for GGUF also q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q2_k_s, q3_k_s, q3_k_m, q3_k_l, "
        "q4_k_s, q4_k_m, q5_k_s, q5_k_m, q6_k, iq4_nl or iq4_xs (default: no value changes)",
    )
    command.add_argument(
        "--tensor-type",
        type=pattern_and_type,
        action=Pairs,
        default=[],
        metavar="REGEX=TYPE",
        help="a type for the matrices whose names match, such as ffn_down=q6_k; may be repeated",
    )
    command.add_argument("--imatrix", metavar="FILE", help="an importance matrix from `gemma3n imatrix` or llama.cpp")
    command.add_argument(
        "--calibrate",
        action="append",
        metavar="FILE",
        help="a text or conversations, with which rounding errors are corrected (GPTQ); may be repeated",
    )
    command.add_argument(
        "--calibration-tokens", type=positive, metavar="N", help="about how many tokens to take (default: 8192)"
    )
    command.add_argument("--size", help="with --calibrate, choose each tensor's type to fit this size, such as 2.2G")
    command.add_argument(
        "--publish",
        action="append",
        metavar="TYPES",
        help="make DEST a folder to upload, with these types, such as q8_0,q4_k_m, a model card and a Modelfile",
    )
    command.add_argument(
        "--evaluate",
        action="append",
        metavar="FILE",
        help="the text for the card's figures (default: a part of the calibration's that is held out)",
    )
    command.add_argument(
        "--override-kv",
        type=key_and_value,
        action=Pairs,
        default=[],
        metavar="KEY=VALUE",
        help="set GGUF metadata, or an entry of config.json; may be repeated",
    )
    command.add_argument("--split-max-size", metavar="SIZE", help="write shards of at most this size, such as 2G")
    command.add_argument("--dry-run", action="store_true", help="print the plan and its size, and write nothing")
    command.add_argument("--force", action="store_true", help="replace a model that is at DEST")
    _add_revision(command)
    _add_media(command)
    adapter_flags.add_merging(command)
    _add_threads(command)
    _add_slicing(command)


def _add_slicing(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("slicing")
    group.add_argument(
        "--prune-layers", type=numbers, action="extend", metavar="LIST", help="layers to drop, such as 20,21,22"
    )
    group.add_argument("--ffn-widths", type=numbers, metavar="LIST", help="FFN units to keep: one, or one per layer")
    group.add_argument("--slice", metavar="e2b", help="take Gemma 3n E2B out of E4B")


def _add_model(
    command: argparse.ArgumentParser, adapters: bool = True, is_required: bool = False
) -> argparse._ArgumentGroup:
    group = command.add_argument_group("model")
    group.add_argument(
        "-m", "--model", default=DEFAULT_MODEL, required=is_required, help=_SOURCES if is_required else _MODEL_HELP
    )
    _add_revision(group)
    _add_media(group)
    _add_compute(group)
    group.add_argument(
        "--unpack",
        action=Switch,
        help="unpack quantized weights once, at load (default: on a GPU that has no kernels for them, if they fit)",
    )
    group.add_argument("--table-on-device", action="store_true", help="put the per-layer table on the GPU too")
    group.add_argument(
        "--cache-type",
        type=str.lower,
        choices=("q8_0", "f16", "bf16", "f32"),
        help="of keys and values; q8_0 takes half the memory, on the CPU (default: f16, or as --dtype)",
    )
    _add_slicing(command)
    if adapters:
        adapter_flags.add_applying(command)
    return group


def _add_compute(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--device", help="cpu, cuda, mps or another torch device (default: a GPU if there is one)")
    group.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="float32 is exact (default: fastest)"
    )
    _add_threads(group)


def _add_revision(group: argparse._ActionsContainer) -> None:
    group.add_argument("--revision", metavar="NAME", help="a branch, a tag or a commit of a model on the hub")


def _add_media(group: argparse._ActionsContainer) -> None:
    where = 'where the towers for images and sound are, if not with the model: a folder, a projector or "owner/repo"'
    group.add_argument("--media", metavar="SOURCE", help=where)
    group.add_argument("--no-media", nargs=0, const=False, dest="media", help="leave the towers out")


def _add_threads(group: argparse._ActionsContainer) -> None:
    group.add_argument("-t", "--threads", type=positive, metavar="N", help="default: torch's choice")


def _add_server(command: argparse.ArgumentParser) -> None:
    command.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    command.add_argument("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    command.add_argument("--api-key", metavar="KEY", help="require this bearer token (default: $GEMMA3N_API_KEY)")
    command.add_argument(
        "--cors", action="append", default=[], metavar="ORIGIN", help="let this site's pages call it; may be repeated"
    )
    command.add_argument("--name", help="what to call the model (default: its file or repository)")
    command.add_argument(
        "--pooling", choices=["mean", "last", "cls"], help="for embeddings (default: the model's, or mean)"
    )
    command.add_argument("--embedder", metavar="MODEL", help="a second model, for /v1/embeddings")
    command.add_argument("--reranker", metavar="MODEL", help="another, for /v1/rerank")
    command.add_argument(
        "--max-queue", type=positive, default=256, metavar="N", help="sequences accepted at once (default: 256)"
    )
    command.add_argument(
        "--max-body-size",
        type=positive,
        metavar="BYTES",
        help="of a request (default: 2 MiB, or 32 MiB with images and sound)",
    )
    _add_engine(command)


def _add_batch(command: argparse.ArgumentParser) -> None:
    command.add_argument("input", metavar="IN", help='JSON Lines, each with a "prompt" or "messages"')
    command.add_argument("output", metavar="OUT", help="gets a line for each; if it exists, the job resumes")
    command.add_argument("--ray", metavar="ADDRESS", help='run on this Ray cluster: HOST:PORT, "auto" or "local"')
    command.add_argument("--workers", type=positive, metavar="N", help="with --ray (default: one per GPU or node)")
    _add_engine(command)
    _add_sampling(command)


def _add_engine(command: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    model = _add_model(command)
    model.add_argument(
        "--chat-template", metavar="NAME|FILE", help="gemma, gemma4, gemma4-large, chatml, rwkv-world or a Jinja file"
    )
    model.add_argument("-c", "--capacity", type=positive, metavar="N", help="tokens held (default: the model's limit)")
    _add_long_texts(command)
    return model


def _add_long_texts(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("long texts")
    names = "snapkv, h2o or streamingllm, as in snapkv:256"
    group.add_argument("--cache-policy", metavar="NAME:BUDGET", help=f"{_help('cache_policy')}: {names}")
    group.add_argument("--self-extend", type=int, metavar="N", help=_help("self_extend"))
    window_help = f"{_help('self_extend_window')} (default: a quarter of the context length)"
    group.add_argument("--self-extend-window", type=int, metavar="N", help=window_help)


def _add_sampling(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("sampling (the defaults are the model's)")
    limit_help = f"{_help('max_tokens')} (default: {_DEFAULTS.max_tokens}, unless the model has its own)"
    group.add_argument("-n", "--max-tokens", type=int, metavar="N", help=limit_help)
    _add_declared(group, per_request=True)
    group.add_argument(
        "--logit-bias",
        type=token_and_bias,
        action=Pairs,
        metavar="ID=BIAS",
        help=f"{_help('logit_bias')}; may be repeated",
    )
    group.add_argument("--stop", action="append", metavar="TEXT", help=f"{_help('stop')}; may be repeated")
    stop_help = f"{_help('stop_tokens')}; may be repeated"
    group.add_argument("--stop-token", type=int, action="append", dest="stop_tokens", metavar="ID", help=stop_help)
    group.add_argument("--regex", metavar="PATTERN", help=_help("regex"))
    group.add_argument("--grammar", metavar="FILE|TEXT", help=_help("grammar"))
    group.add_argument("--json-schema", metavar="FILE|JSON", help=_help("schema"))
    group.add_argument("--chat-template-kwargs", type=json_object, metavar="JSON", help="variables for the template")
    group.add_argument("--think", action=Switch, help="reason before answering, if the model can")


def _add_generation(command: argparse.ArgumentParser) -> None:
    _add_engine(command).add_argument("--system", metavar="TEXT", help="a system message")
    _add_sampling(command)
    group = command.add_argument_group("context and drafts")
    _add_declared(group, per_request=False)
    group.add_argument("--draft", metavar="auto|none|ngram|MODEL", default="auto", help=_help("draft"))


def _add_declared(group: argparse._ArgumentGroup, per_request: bool) -> None:
    """The flags that follow from engine/options.py."""
    for name, declaration in DECLARATIONS.items():
        if not declaration.has_flag or declaration.per_request != per_request:
            continue
        spellings = [name, *(alias for alias, meant in ALIASES.items() if meant == name)]
        flags = [f"--{spelling.replace('_', '-')}" for spelling in spellings]
        if declaration.kind is bool:
            group.add_argument(*flags, action="store_true", help=declaration.help)
        elif declaration.kind is int:
            # A model may bring its own defaults, but only for the options of a request.
            default = "" if per_request else f" (default: {getattr(_DEFAULTS, name)})"
            group.add_argument(*flags, type=int, metavar="N", help=declaration.help + default)
        else:
            group.add_argument(*flags, type=float, metavar="X", help=declaration.help)


def _help(option: str) -> str:
    return DECLARATIONS[option].help
