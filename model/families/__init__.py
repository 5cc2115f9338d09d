"""The other architectures, each with the blocks that only it needs so far. Nothing in the folder above uses them."""
