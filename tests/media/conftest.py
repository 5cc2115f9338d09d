import pytest
import torch
from multimodal import save_multimodal

import gemma3n


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_multimodal(tmp_path_factory.mktemp("multimodal"))


@pytest.fixture(scope="session")
def seeing(folder):
    """In float32. Tests must not change it."""
    return gemma3n.load(folder, dtype=torch.float32)


@pytest.fixture
def lm(folder):
    return gemma3n.load(folder, dtype=torch.float32)
