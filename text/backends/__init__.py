"""Tokenizer backends (sentencepiece, tokenizers and RWKV's World), and converting between their files."""
