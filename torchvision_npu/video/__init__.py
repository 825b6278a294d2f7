"""Video reading. PyAV, and every module here that needs it, is imported by the first read."""

from .api import read_frames, read_video, read_video_timestamps

__all__ = ["read_frames", "read_video", "read_video_timestamps"]
