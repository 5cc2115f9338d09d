"""The pools in which only some rows have a cell. No step over them is replayed."""
