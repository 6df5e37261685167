"""Rounds that span several ranks."""
