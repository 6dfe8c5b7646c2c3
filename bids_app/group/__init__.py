"""The group level: reading a cohort and its users' tables, and writing its results."""
