"""Compares a Hugging Face folder's ids, logits and greedy text here, in transformers and in llama.cpp."""

import gc
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import torch
import transformers

import gemma3n
from gemma3n.kernels.cpu import extension

TEXTS = [
    "The capital of France is",
    "def f(x):\r\n\tif x:\n        return [1, 22, 333]\n\n\nend ",
    "<table><tr><td>naïve</td></tr></table> <b>日本語</b> 🦙",
]
PROSE = (
    "A river begins as rain on high ground. The water gathers in brooks, which join one another on their way down, and "
    "it carries sand and stones with it. Where the land grows flat, the current slows and lets them fall. "
)
QUESTION = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
SCORED, NEW_TOKENS = 64, 24


@dataclass
class Outputs:
    """What one program makes of the inputs."""

    encoded: list[list[int]]  # TEXTS, without BOS
    logits: torch.Tensor  # [SCORED, vocab], at the end of a text that is longer than the window
    greedy: list[int]


@dataclass
class Report:
    lines: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def check(self, name, passed, detail=""):
        self.lines.append(f"{'ok  ' if passed else 'FAIL'} {name}{': ' if detail else ''}{detail}")
        self.failures += [] if passed else [name]

    def __str__(self):
        return "\n".join(self.lines)


def compare_with_peers(name, folder, scratch, our_folder=None):
    """Only one model is in memory at a time. our_folder: what we load, where that is to differ."""
    report, source = Report(), our_folder or folder
    report.lines += [name, f"{platform.platform()}, Python {platform.python_version()}, {extension.active} kernels"]
    packages = ["gemma3n-torch", "torch", "transformers", *["llama-cpp-python"] * bool(find_spec("llama_cpp"))]
    report.lines.append(", ".join(f"{package} {version(package)}" for package in packages))

    with gemma3n.load(source, dtype=torch.float32) as lm:
        prompt, stops, length = lm.encode_chat(QUESTION), lm.tokenizer.stop_ids, lm.model.config.window + 2 * SCORED
        ids, decode = lm.tokenizer.encode(PROSE * (1 + length // 30))[:length], lm.tokenizer.decode
        exact = _ours(lm, ids, prompt)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    their_prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    report.check("transformers: chat ids", prompt == their_prompt)
    theirs = _transformers(folder, tokenizer, ids, prompt, stops)
    report.check("transformers: text ids", exact.encoded == theirs.encoded)
    error = ((exact.logits - theirs.logits).norm() / theirs.logits.norm()).item()
    report.check("transformers: float32 logits", error < 1e-3, f"relative error {error:.1e}")
    texts = f"{decode(exact.greedy)!r} here, {decode(theirs.greedy)!r} there"
    report.check("transformers: greedy text", exact.greedy == theirs.greedy, texts)

    if not find_spec("llama_cpp"):
        report.lines.append('--   llama.cpp: not compared; install the extra "llama-cpp"')
        return report
    path = gemma3n.convert_model(source, scratch / "q8_0.gguf", type="q8_0").path
    with gemma3n.load(path) as lm:
        ours = _ours(lm, ids, prompt)
    peer = _llama_cpp(path, ids, prompt, stops)
    path.unlink()
    report.check("llama.cpp: text ids", ours.encoded == peer.encoded)
    divergences = [_divergence(each.logits, theirs.logits) for each in (ours, peer)]
    detail = "KL divergence from transformers {:.5f} here, {:.5f} there".format(*divergences)
    report.check("llama.cpp: Q8_0 logits", max(divergences) < 0.05, detail)
    # Both round activations, each in its own way, so a near tie may part the texts.
    same = "the same" if ours.greedy == peer.greedy else "not the same, which is no failure"
    report.lines.append(
        f"     llama.cpp: greedy text is {same}: {decode(ours.greedy)!r} here, {decode(peer.greedy)!r} there"
    )
    return report


def _ours(lm, ids, prompt):
    context = lm.context(len(ids))
    context.decode(ids[:-SCORED], logits="none")
    return Outputs(
        [lm.tokenizer.encode(text, bos=False) for text in TEXTS],
        context.decode(ids[-SCORED:], logits="all"),
        lm.generate(prompt, max_tokens=NEW_TOKENS, temperature=0, repetition_penalty=1).tokens,
    )


@torch.no_grad()
def _transformers(folder, tokenizer, ids, prompt, stops):
    """The text model alone, as the towers would need more memory and more packages."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    model, loaded = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        key_mapping={r"^model\.language_model\.": "model."},
        output_loading_info=True,
    )
    assert not loaded["missing_keys"], f"transformers did not find {loaded['missing_keys']}"

    def last_logits(tokens, count):
        return model(torch.tensor([tokens]), use_cache=False, logits_to_keep=count).logits[0]

    encoded = [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]
    greedy = _greedy(lambda tokens: last_logits(tokens, 1)[0, : len(tokenizer)], prompt, stops)
    outputs = Outputs(encoded, last_logits(ids, SCORED), greedy)
    model = None
    gc.collect()
    return outputs


def _llama_cpp(path, ids, prompt, stops):
    import llama_cpp

    peer = llama_cpp.Llama(str(path), n_ctx=len(ids) + len(prompt) + NEW_TOKENS, logits_all=True, verbose=False)

    def last_logits(tokens, count):
        peer.reset()
        peer.eval(tokens)
        return torch.from_numpy(np.array(peer.scores[len(tokens) - count : len(tokens)]))

    encoded = [peer.tokenize(text.encode(), add_bos=False) for text in TEXTS]
    return Outputs(encoded, last_logits(ids, SCORED), _greedy(lambda tokens: last_logits(tokens, 1)[0], prompt, stops))


def _greedy(next_logits, prompt, stops):
    tokens = []
    while len(tokens) < NEW_TOKENS and (token := int(next_logits(prompt + tokens).argmax())) not in stops:
        tokens.append(token)
    return tokens


def _divergence(logits, exact):
    """Mean KL(exact || logits), over the ids that both have: a GGUF leaves out those of images and audio."""
    shared = min(logits.shape[1], exact.shape[1])
    logits, exact = (each[:, :shared].log_softmax(-1) for each in (logits, exact))
    return (exact.exp() * (exact - logits)).sum(-1).mean().item()
