"""A stand-in for DrivingSDK. CANN collects custom kernels once, so a late import adds none."""

from npu_simulator._runtime import runtime

came_too_late = runtime.sim_initialized()
