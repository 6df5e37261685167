"""Self-contained HTML pages and tables for runs and comparisons."""
