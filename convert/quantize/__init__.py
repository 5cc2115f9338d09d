"""Choosing a type for each tensor, and turning values into it."""
