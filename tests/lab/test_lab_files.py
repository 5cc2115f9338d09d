"""What earlier releases wrote still opens. Never regenerate the files in data/."""

import shutil

import pytest
import torch
from adapters import in_peft, logits_of
from checkpoints import relative_error
from conversions import gguf_values
from places import DATA

import gemma3n
from gemma3n.lab.tuning import training


@pytest.fixture
def lm():
    return gemma3n.load(DATA / "cache-v1-model.gguf", dtype=torch.float32)


def test_a_session(lm):
    session = lm.load_session(DATA / "lab-v1-session.safetensors", max_tokens=3, temperature=0)
    assert [message["role"] for message in session.messages] == ["user", "assistant"]
    assert session.send("ha").reused_tokens > len(lm.encode_chat([{"role": "user", "content": "the dog"}]))


@pytest.mark.parametrize("name", ["lab-v1-adapter", "lab-v1-adapter.gguf"])
def test_an_adapter(lm, name):
    expected = logits_of(in_peft(lm.to_transformers(), DATA / "lab-v1-adapter"))
    assert relative_error(logits_of(lm), expected) > 0.02
    lm.load_lora(DATA / name)
    assert relative_error(logits_of(lm), expected) < 1e-4


def test_a_control_vector(lm):
    stored = gguf_values(path := DATA / "lab-v1-control-vector.gguf")
    directions = lm.load_control_vector(path).directions
    assert list(directions) == [1, 2] and directions[2].tolist() == stored["direction.2"].tolist()


@pytest.mark.parametrize("version", [1, 2])
def test_a_training_checkpoint(lm, tmp_path, monkeypatch, version):
    """It was cut off after two of the four steps that gave the stored adapter."""
    steps, step = [], training.Trainer._step
    monkeypatch.setattr(training.Trainer, "_step", lambda self, number: steps.append(number) or step(self, number))
    shutil.copy(DATA / f"lab-v{version}-training.safetensors", tmp_path / "a.checkpoint")
    settings = {"rank": 2, "targets": "up_proj", "steps": 4, "batch_size": 1, "learning_rate": 0.05}
    lm.finetune(["the dog returning", "def return", "ha ho hi"], tmp_path / "a", **settings)
    resumed = logits_of(lm)
    lm.load_lora(DATA / "lab-v1-adapter")
    assert steps == [2, 3] and relative_error(resumed, logits_of(lm)) < 1e-3
