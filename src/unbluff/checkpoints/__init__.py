"""Writes a pipeline's edit and steering vector into a standard checkpoint, which loads without this package."""
