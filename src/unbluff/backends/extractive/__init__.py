"""The `extractive` backend replies with the part of the documents that answers, verbatim."""
