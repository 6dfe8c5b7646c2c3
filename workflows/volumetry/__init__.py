"""Volumes and quality checks."""
