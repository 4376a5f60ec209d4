"""Reads tables from the file formats that users save."""
