"""Finding, reading and writing the towers for images and sound."""
