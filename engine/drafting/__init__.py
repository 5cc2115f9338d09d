"""Speculative decoding: something fast guesses the next tokens, and the model checks them in one step.

A new kind of drafter implements `Drafter` from drafter.py, and gets a case in choice.py.
"""
