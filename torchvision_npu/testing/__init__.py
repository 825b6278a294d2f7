"""Checks that compare an engine or an operator with an independent reference."""
