"""The datasets and prompts that only evaluation uses."""
