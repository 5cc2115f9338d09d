"""The name under which engine/saving/file_digests.py imports `tuning_cache.cache_folder`."""

from .tuning_cache import cache_folder as cache_folder
