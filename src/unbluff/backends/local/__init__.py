"""The `local` backend generates candidates with a model in this process, at several steering strengths."""
