"""One parser per file format. Each converts a file's bytes to a `ParsedDocument`."""
