"""Long-running jobs: progress, caching, atomic outputs and distribution over Ray."""
