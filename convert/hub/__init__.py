"""Finding and fetching a model on the Hugging Face hub."""
