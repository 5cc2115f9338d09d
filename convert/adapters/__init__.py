"""LoRA adapters and control vectors, in each of their forms."""
