"""Quantization: choosing a type for each tensor, and encoding its values in that type."""
