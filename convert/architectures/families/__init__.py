"""The files of the architectures in model/families."""
