"""The models that Ollama has downloaded: its store, and what the layers of a manifest mean."""
