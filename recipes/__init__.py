"""How the shipped models are rebuilt; see docs/models.md."""
