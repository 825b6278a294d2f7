"""Draws the pictures in this folder: python Data/draw.py"""

from pathlib import Path

from torchvision_npu.cli.pictures import write_folder

write_folder(Path(__file__).parent)
