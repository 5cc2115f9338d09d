"""LoRA adapters and control vectors, in the formats of PEFT, MLX and llama.cpp."""
