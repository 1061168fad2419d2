"""Train YOLO with injected attention, in Ultralytics' own loop.

python examples/ultralytics_yolo.py yolov8n.pt data.yaml

`YOLO.train` builds a new model from the YAML and copies over the weights that fit, so attention
injected beforehand would be dropped. Inject in the trainer's `get_model` instead.
"""

import sys

from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

import attnzoo


class AttentionTrainer(DetectionTrainer):
    def get_model(self, cfg=None, weights=None, verbose=True):
        model = attnzoo.inject(super().get_model(cfg, weights, verbose), "cbam")
        if weights is not None and attnzoo.injected(weights):  # resuming, or fine-tuning further
            model.load(weights)
        return model


if __name__ == "__main__":
    YOLO(sys.argv[1]).train(trainer=AttentionTrainer, data=sys.argv[2])
