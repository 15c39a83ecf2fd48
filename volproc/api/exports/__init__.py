"""One module for each format of `export`, apart from CSV, which joins many results in one file.

Each has `SUFFIX`, which is empty if it writes a folder, and `write(result, path) -> dict`, which
gives what `--json` prints. `path` does not exist yet, and is moved into place afterwards.
"""
