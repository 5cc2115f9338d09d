from trained import gemma3  # noqa: F401
