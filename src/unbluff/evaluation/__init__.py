"""Evaluation runs with their metrics and statistics, the PLI search, the analyses and the report."""
