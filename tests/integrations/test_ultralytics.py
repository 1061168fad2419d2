"""Importing Ultralytics patches torch, Pillow and OpenCV, so its tests get a process of their own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="needs Ultralytics")
def test_ultralytics(tmp_path):
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics/Arial.ttf").touch()  # or it would be fetched
    settings = {"OFFLINE": "1", "AUTOINSTALL": "false", "VERBOSE": "false", "CONFIG_DIR": str(tmp_path)}
    environment = os.environ | {f"YOLO_{name}": value for name, value in settings.items()}
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("ultralytics_cases.py")]
    subprocess.run([*command, "--basetemp", tmp_path / "cases"], env=environment, check=True)
