"""Every family that writes text, on random weights, against transformers or the paper's equations."""

import pytest
import torch
import transformers
from checkpoints import relative_error
from conversions import TEXTS, folder_weights, ignore_caveats
from families import DECODERS, SEQ2SEQ, reference_logits, sequence

import gemma3n
from gemma3n import Batch

pytestmark = [pytest.mark.parametrize("name", [*DECODERS, *SEQ2SEQ]), ignore_caveats]


@torch.no_grad()
def logits_of(lm, ids):
    return lm.model(torch.tensor([ids]))[0]


def greedy(name, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(reference_logits(name, ids)[-1, :480].argmax().item())
    return ids[len(prompt) :]


def test_whole_chunked_and_step_by_step_far_past_the_window(member, name):
    lm, ids = member(name), sequence(name, 60)
    expected, context = reference_logits(name, ids), lm.context(keep_window=False, micro_batch=7)
    assert relative_error(logits_of(lm, ids), expected) < 1e-4
    rows = [context.decode(ids[:45], logits="all"), *(context.decode([token]) for token in ids[45:])]
    assert relative_error(torch.cat(rows), expected) < 1e-4
    context.cache.check()


def test_ragged_batches_with_a_cache_and_with_padding(member, name):
    lm, texts = member(name), [sequence(name, length, length) for length in (21, 9, 14)]
    expected, context = [reference_logits(name, ids) for ids in texts], lm.context()
    places = [(t, seq) for t in range(21) for seq in (2, 0, 1) if t < len(texts[seq]) - 1]
    found = context.decode(Batch([texts[seq][t] for t, seq in places], [seq for _, seq in places]), logits="all")
    assert relative_error(found, torch.stack([expected[seq][t] for t, seq in places])) < 1e-4
    last = context.decode(Batch([ids[-1] for ids in texts], range(3)))
    assert relative_error(last, torch.stack([each[-1] for each in expected])) < 1e-4
    padded = torch.tensor([texts[0], [0] * 12 + texts[1], texts[2] + [0] * 7])
    mask = torch.tensor([[1] * 21, [0] * 12 + [1] * 9, [1] * 14 + [0] * 7])
    assert relative_error(lm.model(padded, attention_mask=mask)[mask == 1], torch.cat(expected)) < 1e-4


def test_generating_with_shared_prefixes_and_a_saved_cache(member, name, tmp_path):
    lm, prompts = member(name), [sequence(name, 30), sequence(name, 30)[:22], sequence(name, 11, 1)]
    options = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
    options["logits_processor"] = lambda ids, scores: scores.index_fill(1, torch.arange(480, 512), -torch.inf)
    expected = [greedy(name, prompt, 6) for prompt in prompts]
    assert [reply.tokens for reply in lm.generate(prompts, **options)] == expected
    twins = lm.generate(prompt := sequence(name, 25, 2), n=2, **options)
    assert twins[0].tokens == twins[1].tokens and twins[1].reused_tokens == 24
    lm.save_cache(tmp_path / "cache")
    (other := member(name)).load_cache(tmp_path / "cache")
    resumed = other.generate(prompt + twins[0].tokens, **options)
    assert resumed.reused_tokens == 30 and resumed.tokens == greedy(name, prompt + twins[0].tokens, 6)
    logprobs = reference_logits(name, prompts[0]).log_softmax(-1)[range(21, 29), prompts[0][22:]]
    assert lm.score(prompts[1], prompts[0][22:], per_token=True) == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_to_gguf_and_back_to_a_folder_changes_no_value(family, member, name, tmp_path):
    lm, ids = member(name), sequence(name, 30)
    as_gguf = gemma3n.load(gemma3n.convert_model(family(name), tmp_path / "model.gguf").path, dtype="float32")
    again = gemma3n.load(as_gguf.save(tmp_path / "again").path, dtype="float32")
    for other in (as_gguf, again):
        assert relative_error(logits_of(other, ids), reference_logits(name, ids)) < 1e-4
        assert list(map(other.tokenizer.encode, TEXTS)) == list(map(lm.tokenizer.encode, TEXTS))
    ours, theirs = folder_weights(tmp_path / "again"), folder_weights(family(name))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in theirs)


def test_transformers_runs_what_we_hand_it(member, name, tmp_path):
    lm, ids = member(name), sequence(name, 20)
    if name == "rwkv":
        for method in (lm.to_transformers, lm.as_transformers):
            with pytest.raises(gemma3n.InvalidArgument, match="transformers"):
                method()
        return
    auto = transformers.AutoModelForSeq2SeqLM if name in SEQ2SEQ else transformers.AutoModelForCausalLM
    source, target = torch.tensor([ids]).tensor_split([9], 1)
    given = (
        {"input_ids": source, "decoder_input_ids": target} if name in SEQ2SEQ else {"input_ids": torch.tensor([ids])}
    )
    for model in (lm.to_transformers(), auto.from_pretrained(lm.save(tmp_path / "saved").path)):
        assert relative_error(model(**given).logits[0, -11:], reference_logits(name, ids)[-11:]) < 1e-4


@pytest.mark.filterwarnings("ignore:.*are quantized again")
def test_packed_weights_on_the_kernels_agree_with_their_exact_values(family, name, tmp_path, kernel_set):
    path, ids = gemma3n.convert_model(family(name), tmp_path / "model.gguf", type="q8_0").path, sequence(name, 30)
    fast, exact = gemma3n.load(path), gemma3n.load(path, dtype="float32")
    assert any(getattr(module, "packing", None) == "Q8_0" for module in fast.model.layers[1].modules())
    expected = logits_of(exact, ids)
    for lm, tolerance in ((exact, 1e-4), (fast, 0.04)):
        context = lm.context()
        found = torch.cat([context.decode(ids[:20], logits="all"), *(context.decode([token]) for token in ids[20:])])
        errors = (found - expected).abs().amax(1) / expected.abs().max()
        assert errors.quantile(0.5 if lm is fast else 1) < tolerance  # rounding may send a token to another expert
    assert fast.generate(ids, max_tokens=3, ignore_eos=True).finish_reason == "length"


def test_traces_edits_and_adapters(member, name, tmp_path):
    lm, ids = member(name, chat_template="chatml"), sequence(name, 20)
    trace = lm.trace(ids, "**", grad=True)
    trace.logits[-1, 7].backward()
    assert trace["layers.0"].grad.any() and relative_error(trace.logits, reference_logits(name, ids)) < 1e-4
    with lm.edit({"layers.1": lambda x: x.flip(-1)}):
        edited = lm.context().decode(ids)[0]
        assert relative_error(edited, logits_of(lm, ids)[-1]) < 1e-4 < 0.1 < relative_error(edited, trace.logits[-1])
    if name != "rwkv":
        with lm.edit({"layers.1.self_attn.weights": torch.square}):
            edited = lm.context().decode(ids)[0]
            assert relative_error(edited, logits_of(lm, ids)[-1]) < 1e-4 < relative_error(edited, trace.logits[-1])
    data = [{"prompt": "the value of", "completion": "an object is its type"}]
    pair = "the value of" if name in SEQ2SEQ else [{"role": "user", "content": "the value of"}], data[0]["completion"]
    before = lm.score(*pair)
    lm.finetune(data, tmp_path / "adapter", steps=4, learning_rate=3e-3, progress=False)
    assert (after := lm.score(*pair)) > before + 1
    (other := member(name, chat_template="chatml")).load_lora(tmp_path / "adapter")
    merged = gemma3n.load(lm.save(tmp_path / "merged.gguf").path, dtype="float32")
    assert [each.score(*pair) for each in (other, merged)] == pytest.approx([after] * 2, abs=1e-2)
