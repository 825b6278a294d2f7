"""For the hundreds of interpreters that the tests start. The collector takes a quarter of each one's time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
