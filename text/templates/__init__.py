"""Chat templates: the Jinja sandbox that runs them, and the built-in ones."""
