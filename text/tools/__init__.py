"""Tool calls: how a model is told of its tools, what it may then write, and reading its calls out of the reply."""
