"""Reading the files that people give us, and writing so that nothing is lost."""
