"""The checkpoint formats of the architectures in model/families/."""
