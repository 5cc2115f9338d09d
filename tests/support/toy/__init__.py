"""An architecture from outside the package: model.py has its mathematics, and files.py what files say about it."""
