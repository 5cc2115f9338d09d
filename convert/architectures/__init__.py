"""What files say about each architecture."""
