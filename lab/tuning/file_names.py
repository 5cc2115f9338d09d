"""Telling the name of a file from a text, so that no name is trained on."""

import os
import re

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar")
OTHER_SUFFIXES = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".arrow", ".feather")
_DATA_SUFFIXES = (".txt", ".md", ".parquet", *JSON_SUFFIXES, *TABLE_SUFFIXES, *PACKED_SUFFIXES, *OTHER_SUFFIXES)
_PATH_OR_ADDRESS = re.compile(r"\w+://\S+|[\w.~:/\\-]*[/\\][\w.-]*\.[A-Za-z]\w{0,5}")
_LONGEST_NAME = 4096


def may_name_file(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    line = item.strip()
    if "\n" in line or len(line) > _LONGEST_NAME:
        return False
    if line.lower().endswith(_DATA_SUFFIXES) or _PATH_OR_ADDRESS.fullmatch(line):
        return True
    return bool(line.strip("./")) and os.path.exists(os.path.expanduser(line))


def surely_names_file(item: object) -> bool:
    """Stricter than `may_name_file`: a sentence can end in ".txt", and a word can happen to be the name of a file."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if "\n" in item or not item.strip("./"):
        return False
    if item.lower().endswith(_DATA_SUFFIXES) and " " not in item:
        return True
    has_folder_or_suffix = bool(os.path.dirname(item) or os.path.splitext(item)[1])
    return has_folder_or_suffix and os.path.exists(os.path.expanduser(item))
