"""Cache policies, which decide the tokens that each head keeps. Start at policy.py."""
