"""generate, chat and stream."""

import shutil

import pytest
import torch
from checkpoints import END_OF_TURN, EOS, PIECES, W, edit_json, random_ids, reference, reference_logits

import gemma3n

PROMPT = random_ids(W + 3)
GREEDY = {"temperature": 0, "ignore_eos": True}


def test_greedy_tokens_and_logprobs_are_transformers(exact, kernel_set):
    out = exact.generate(PROMPT, max_tokens=3 * W, top_logprobs=3, **GREEDY)
    expected = reference("gemma3n").generate(
        torch.tensor([PROMPT]), max_new_tokens=3 * W, eos_token_id=None, suppress_tokens=list(range(PIECES, 496))
    )
    assert out.tokens == expected[0, len(PROMPT) :].tolist()
    assert (out.finish_reason, out.prompt_tokens, out.text) == (
        "length",
        len(PROMPT),
        exact.tokenizer.decode(out.tokens),
    )
    rows = reference_logits("gemma3n", PROMPT + out.tokens)[len(PROMPT) - 1 : -1].log_softmax(-1)[:, :PIECES]
    assert out.logprobs == pytest.approx(rows.amax(-1).tolist(), abs=1e-4)
    assert [list(top) for top in out.top_logprobs] == rows.topk(3).indices.tolist()


def test_the_shape_of_the_result_follows_the_prompt(demo):
    options = {"max_tokens": 5, "seed": 1}
    ids = demo.tokenizer.encode("KING")
    one = demo.generate("KING", **options)
    for same in (ids, tuple(ids), torch.tensor(ids), torch.tensor(ids).numpy()):
        assert demo.generate(same, **options).tokens == one.tokens
    assert [out.tokens for out in demo.generate(["KING", ids], **options)] == [one.tokens] * 2
    assert [len(samples) for samples in demo.generate(["KING", "QUEEN"], n=3, **options)] == [3, 3]
    assert demo.generate([]) == []
    nothing = demo.generate("KING", max_tokens=0)
    assert (nothing.tokens, nothing.text, nothing.finish_reason) == ([], "", "length")


def test_a_seed_fixes_the_text(demo):
    def text(seed):
        return demo.generate("ROMEO:", max_tokens=40, seed=seed).text

    assert text(1) == text(1) != text(2)
    assert text(None) != text(None)


def test_the_demo_answers_in_english_and_stops(demo):
    replies = demo.chat([{"role": "user", "content": "Who goes there?"}], seed=0, n=8)
    assert all(reply.finish_reason == "stop" and "<" not in reply.text for reply in replies)
    words = " ".join(reply.text for reply in replies).lower().split()
    common = {"the", "and", "i", "to", "of", "you", "my", "a", "that", "in", "is", "not", "it", "with", "he", "be"}
    assert sum(word in common for word in words) > len(words) / 8


@pytest.mark.parametrize("marker", [EOS, END_OF_TURN])
def test_either_end_stops_and_is_not_printed(fresh, marker):
    lm, steps = fresh(), []

    def end_at_the_third(_, __, logits):
        steps.append(1)
        return logits.index_fill(-1, torch.tensor(marker), 99 if len(steps) == 3 else -99)

    lm.model.lm_head.register_forward_hook(end_at_the_third)
    out = lm.generate(PROMPT, temperature=0)
    assert (len(out.tokens), len(out.logprobs), out.finish_reason) == (2, 2, "stop")
    assert out.text == lm.tokenizer.decode(out.tokens)


def test_stop_strings_streamed_and_not(demo):
    options = {"max_tokens": 40, "seed": 3, "ignore_eos": True}
    whole = demo.generate("ROMEO:", **options).text
    cases = [(whole[i : i + 7], whole[: whole.index(whole[i : i + 7])], "stop") for i in range(20, 30)]
    for stop, text, reason in [*cases, (whole[-4:] + "never", whole, "length")]:
        out, pieces = demo.generate("ROMEO:", stop=stop, **options), list(demo.stream("ROMEO:", stop=[stop], **options))
        assert out.text == "".join(piece.text for piece in pieces) == text
        assert [piece.finish_reason for piece in pieces] == [None] * len(out.tokens) + [reason]
        assert [piece.token for piece in pieces[:-1]] == out.tokens == pieces[-1].result.tokens


def test_chat_is_generate_on_the_rendered_prompt(demo):
    messages = [{"role": "user", "content": "Speak."}]
    expected = demo.generate(demo.encode_chat(messages), seed=5).text
    assert demo.chat(messages, seed=5).text == "".join(p.text for p in demo.stream(messages, seed=5)) == expected
    assert [reply.text for reply in demo.chat([messages, messages], seed=5)] == [expected] * 2


def test_the_files_sampling_defaults_apply(folders, exact, tmp_path):
    folder = shutil.copytree(folders["gemma3n"], tmp_path / "m")
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1)
    lm, greedy = gemma3n.load(folder, dtype="float32"), exact.generate(PROMPT, max_tokens=12, temperature=0).tokens
    assert (
        lm.generate(PROMPT, max_tokens=12).tokens
        == greedy
        != lm.generate(PROMPT, max_tokens=12, top_k=0, seed=0).tokens
    )


def test_the_context_limit(fresh):
    lm = fresh(capacity=20)
    with pytest.raises(gemma3n.PromptTooLong, match="has 21 tokens, but the context holds 20"):
        lm.stream(random_ids(21))
    out = lm.generate(random_ids(15), max_tokens=None, **GREEDY)
    assert (len(out.tokens), out.finish_reason) == (6, "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be a number of at least 0"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ({"max_tokens": 2.5}, "max_tokens must be a whole number"),
        ({"stop": ""}, "non-empty"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"think": 1}, "did you mean 'thinking'"),
        ({"toolbox": 1}, "there is no option 'toolbox'; did you mean 'tools'"),
        ({"draft": "magic"}, "draft must be"),
        ({"prompt": [1.5]}, "flat list of 64-bit integers"),
        ({"prompt": [[]]}, "prompt is empty"),
        ({"prompt": [5000]}, "outside the vocabulary"),
    ],
)
def test_bad_options_are_named(demo, options, message):
    with pytest.raises(gemma3n.InvalidArgument, match=message):
        demo.generate(**{"prompt": "Hi"} | options)


@pytest.mark.parametrize("options", [{"dtype": torch.int8}, {"device": "abacus"}, {"capacity": 0}])
def test_bad_load_options_are_named(options):
    with pytest.raises(gemma3n.InvalidArgument, match=next(iter(options))):
        gemma3n.load("demo", **options)


def test_nan_logits_are_an_error_not_text(demo):
    demo.model.layers[1].input_layernorm.weight.data[0] = torch.nan
    with pytest.raises(gemma3n.NumericalError, match="float16"):
        demo.generate("Hi")


def test_every_error_is_exported_and_is_a_builtin_too():
    for name, error in vars(gemma3n.errors).items():
        if isinstance(error, type) and error is not gemma3n.Error:
            assert name in gemma3n.__all__ and issubclass(getattr(gemma3n, name), gemma3n.Error)
            assert issubclass(error, (ValueError, OSError, RuntimeError, ArithmeticError, KeyError, ImportError))
