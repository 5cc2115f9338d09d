"""GGUF files: models, and the small files that go with them."""
