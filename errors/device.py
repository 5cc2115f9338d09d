from . import Error


class OutOfMemory(Error, RuntimeError):
    """A GPU has too little free memory. The message says what is needed, what is free and what to lower."""
