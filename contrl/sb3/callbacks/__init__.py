"""The callbacks that users pass to ``learn()``."""

from contrl.sb3.callbacks.checkpoint import CheckpointCallback
from contrl.sb3.callbacks.evaluation import ContinualEvalCallback
from contrl.sb3.callbacks.metrics import MetricsCallback
from contrl.sb3.callbacks.mitigation import MitigationCallback
from contrl.sb3.callbacks.switch import SwitchCallback

__all__ = ["CheckpointCallback", "ContinualEvalCallback", "MetricsCallback", "MitigationCallback", "SwitchCallback"]
