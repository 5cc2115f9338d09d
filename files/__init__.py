"""File handling: reading users' text and JSON Lines, atomic writes, and locks between processes."""
