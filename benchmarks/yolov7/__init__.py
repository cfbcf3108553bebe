"""The YOLOv7 paper's study: on BCCD, and its speed claim at full size."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PLANS = ROOT / "plans/yolov7"
FUSE = PLANS / "fuse.json"
