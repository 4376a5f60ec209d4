"""Converts the common layouts of multiple-choice files."""
