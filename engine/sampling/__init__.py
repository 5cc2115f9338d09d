"""From logits to a token. sampler.py says what is wanted for a request, and cpu.py and gpu.py compute it."""
