"""A loaded model behind the interface of transformers. Importing any of these files imports that package."""
