"""Quantizing with a text: rounding that corrects its own errors, and a type for each tensor that fits a size."""
