"""From files to logits, beside transformers' processor and model."""

import pytest
import torch
import transformers
from checkpoints import relative_error
from multimodal import (
    asking,
    audio,
    image,
    logits,
    oracle_logits,
    picture,
    random_tensors,
    save_multimodal,
    sound,
    sound_file,
)

import gemma3n
from gemma3n.media.features import emphasised_log_mel
from gemma3n.model.towers import Gemma3nAudio, Gemma3nAudioConfig, Gemma3nVision, Gemma3nVisionConfig

CASES = {
    "an image": lambda a, b, x, y: asking(a, " What is this? "),
    "a sound": lambda a, b, x, y: asking("Listen", x),
    "both": lambda a, b, x, y: asking(x, a, "Why?"),
    "several": lambda a, b, x, y: [*asking(a, b, "or", y), {"role": "assistant", "content": "No"}, *asking(x, "", a)],
}


@pytest.fixture
def parts(tmp_path):
    for seed, (width, height) in enumerate([(301, 187), (90, 700)]):
        picture(seed, width, height).save(tmp_path / f"{seed}.png")
        (tmp_path / f"{seed}.wav").write_bytes(sound_file(sound(2.6, seed), subtype="PCM_16"))
    return [*(image(str(tmp_path / f"{i}.png")) for i in (0, 1)), *(audio(str(tmp_path / f"{i}.wav")) for i in (0, 1))]


@pytest.mark.timm
@pytest.mark.parametrize("case", CASES)
def test_ids_and_logits_at_every_position(seeing, folder, parts, case):
    messages = CASES[case](*parts)
    ids, expected = oracle_logits(folder, messages)
    assert seeing.encode_chat(messages) == ids
    assert relative_error(logits(seeing, messages), expected) < 1e-4


@pytest.mark.timm
def test_a_prefill_in_chunks_that_end_inside_spans(lm, folder, parts):
    lm.runtime.engine().scheduler.budget = lm.runtime.engine().context.micro_batch = 100
    messages = CASES["both"](*parts)
    expected = oracle_logits(folder, messages)[1][-1].log_softmax(0)
    (found,) = lm.chat(messages, max_tokens=1, top_logprobs=20, ignore_eos=True).top_logprobs
    assert found == pytest.approx({token: expected[token].item() for token in found}, abs=1e-4)


@pytest.mark.timm
def test_an_image_of_the_published_size(tmp_path, parts):
    folder, messages = save_multimodal(tmp_path / "m", size=768), asking(parts[0])
    found = logits(gemma3n.load(folder, dtype="float32"), messages)
    assert relative_error(found, oracle_logits(folder, messages)[1]) < 1e-4


@pytest.mark.timm
@pytest.mark.parametrize("through_gguf", [False, True])
def test_transformers_reads_the_folders_that_we_write(folder, tmp_path, parts, through_gguf):
    source = gemma3n.convert_model(folder, tmp_path / "m.gguf").path if through_gguf else folder
    written, messages = gemma3n.convert_model(source, tmp_path / "out").path, CASES["both"](*parts)
    (ids, found), (expected_ids, expected) = oracle_logits(written, messages), oracle_logits(folder, messages)
    assert ids == expected_ids and relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("samples", [513, 640, 641, 16_000, 16_161, 480_000])
def test_the_spectrogram(samples):
    clip = sound(samples / 16_000)
    clip[samples // 2 : samples // 2 + 2000] = 0
    expected = transformers.Gemma3nAudioFeatureExtractor()([clip], return_tensors="pt")["input_features"][0]
    torch.testing.assert_close(torch.from_numpy(emphasised_log_mel(clip, 128)), expected, atol=1e-3, rtol=0)


def loaded(tower, config):
    with torch.device("meta"):
        module = tower(config)
    module.load_state_dict(random_tensors(tower, config), assign=True)
    for each in module.modules():
        each.compute_dtype = torch.float32  # as `dtype="float32"` does
    return module


def their_conformer(ours, **settings):
    theirs = transformers.Gemma3nAudioEncoder(transformers.Gemma3nAudioConfig(**settings)).eval()
    theirs.load_state_dict(ours.state_dict(), assign=True)
    return lambda mel: theirs(mel, torch.zeros(mel.shape[:2], dtype=torch.bool)).last_hidden_state


@pytest.mark.parametrize("frames", [1, 16, 17, 48, 49, 205])
def test_the_conformer_and_its_gradient_with_other_settings(frames):
    shape = {"width": 24, "layers": 2, "heads": 3, "mel_bins": 10, "channels": (5, 3), "history": 4, "conv_size": 3}
    ours = loaded(Gemma3nAudio, Gemma3nAudioConfig(**shape, logit_cap=2.0, residual_weight=0.7)).audio_tower
    theirs = their_conformer(
        ours,
        hidden_size=24,
        conf_num_hidden_layers=2,
        conf_num_attention_heads=3,
        input_feat_size=10,
        sscp_conv_channel_size=[5, 3],
        conf_attention_context_left=5,
        conf_conv_kernel_size=3,
        conf_attention_logit_cap=2.0,
        conf_residual_weight=0.7,
    )
    mel = torch.randn(2, frames, 10, generator=torch.Generator().manual_seed(0)).requires_grad_()
    found, expected = ours(mel), theirs(mel)
    gradients = [torch.autograd.grad(each.sin().sum(), mel)[0] for each in (found, expected)]
    assert relative_error(found, expected) < 1e-5 and relative_error(*gradients) < 1e-4


@pytest.mark.timm
@torch.no_grad()
def test_both_towers_at_their_real_sizes():
    import timm

    ours = loaded(Gemma3nVision, Gemma3nVisionConfig()).vision_tower.timm_model
    with torch.device("meta"):
        theirs = timm.create_model("mobilenetv5_300m_enc").eval()
    theirs.load_state_dict(ours.state_dict(), assign=True)
    pixels = torch.rand(1, 3, 768, 768, generator=torch.Generator().manual_seed(0))
    assert sum(map(torch.numel, ours.parameters())) == 294_126_912
    assert relative_error(ours(pixels.movedim(1, -1)), theirs.forward_features(pixels).movedim(1, -1)) < 1e-4

    ours = theirs = loaded(Gemma3nAudio, Gemma3nAudioConfig()).audio_tower
    mel = torch.from_numpy(emphasised_log_mel(sound(30), 128))[None]
    assert sum(map(torch.numel, ours.parameters())) == 681_348_640
    assert relative_error(ours(mel), their_conformer(ours)(mel)) < 1e-4
