"""The two tokenizer libraries, and converting between their files."""
