"""Parts of the argument parser. Nothing here imports torch."""
