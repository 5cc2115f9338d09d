"""Saved state: its file form, and the fingerprint that ties it to one model."""
