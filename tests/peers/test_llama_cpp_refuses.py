"""llama.cpp either computes our files as we do, or refuses them. Run with: pytest -m llama_cpp"""

import numpy as np
import pytest
import torch
from adapters import logits_of, randomise
from built import build, plain_config
from checkpoints import random_ids, relative_error
from conversions import ignore_caveats
from trained import llama_cpp_logits

pytestmark = [pytest.mark.llama_cpp, ignore_caveats]
IDS = random_ids(24)
USUAL = {"attention_scale": 0.25}
SEVEN_LAYERS = USUAL | {"ffn_widths": (32,) * 7, "sliding": (True,) * 5 + (False, True)}


@pytest.mark.parametrize(
    ("name", "usual", "unusual"),
    [
        ("llama", USUAL, {"attention_scale": 1.0}),
        ("llama", USUAL, {"logit_cap": 0.7}),
        ("llama", USUAL, {"sliding": (True, False) * 2, "window": 4}),
        ("gemma3", SEVEN_LAYERS, {"sliding": (False,) + (True,) * 6}),
    ],
)
def test_it_runs_the_usual_model_and_refuses_the_other(demo, tmp_path, name, usual, unusual):
    lm = build(plain_config(name, **usual), demo.tokenizer)
    assert relative_error(llama_cpp_logits(lm.save(tmp_path / "usual.gguf").path, IDS), logits_of(lm, IDS)) < 1e-2
    path = build(plain_config(name, **usual | unusual), demo.tokenizer).save(tmp_path / "unusual.gguf").path
    with pytest.raises(ValueError, match="Failed to load model"):
        llama_cpp_logits(path, IDS)


def test_it_refuses_an_adapter_that_it_cannot_apply(demo, tmp_path):
    import llama_cpp

    lm = build(plain_config("llama", **USUAL), demo.tokenizer)
    model = str(lm.save(tmp_path / "m.gguf").path)
    usual = randomise(lm.new_lora()).save(tmp_path / "usual.gguf")
    peer = llama_cpp.Llama(model, lora_path=str(usual), n_ctx=len(IDS), logits_all=True, verbose=False)
    peer.eval(IDS)
    assert relative_error(torch.from_numpy(np.array(peer.scores[: len(IDS)])), logits_of(lm, IDS)) < 1e-2
    with pytest.warns(RuntimeWarning, match="tied embedding and head"):
        tied = lm.new_lora(targets=["embed_tokens"]).save(tmp_path / "tied.gguf")
    # It returns a null pointer, which not every version of the binding turns into an error.
    assert llama_cpp.llama_adapter_lora_init(peer.model, bytes(usual))
    assert not llama_cpp.llama_adapter_lora_init(peer.model, bytes(tied))
