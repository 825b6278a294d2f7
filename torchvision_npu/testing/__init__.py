"""Checks that compare an engine or an operator with an independent reference."""

from .operator_case import TOLERANCES, OperatorCase
from .operator_checker import check_operator

__all__ = ["TOLERANCES", "OperatorCase", "check_operator"]
