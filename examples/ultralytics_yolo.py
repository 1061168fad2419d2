"""Train YOLO with injected attention, in Ultralytics' own loop.

python examples/ultralytics_yolo.py yolov8n.pt data.yaml
"""

import sys

from ultralytics import YOLO

import attnzoo

if __name__ == "__main__":
    model = YOLO(sys.argv[1])
    if not attnzoo.injected(model):  # a checkpoint from an earlier run brings its own
        attnzoo.inject(model, "cbam")
    model.train(data=sys.argv[2])
