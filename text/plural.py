"""Plurals for error messages, such as "1 token" and "2 tokens"."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
