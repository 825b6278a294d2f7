"""The host engine. This is the one place that asks whether the C core exists."""

from .core_engine import CoreEngine
from .native import MISSING
from .pillow_engine import PillowEngine

engine: PillowEngine = PillowEngine(MISSING) if MISSING else CoreEngine()
