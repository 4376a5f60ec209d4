"""Runs trees of tokens through an unmodified model. It has no dependency on guards or methods."""

from unbluff.engine.engine import Engine
from unbluff.engine.identity import Identity
from unbluff.engine.loading import ModelSource, load_model
from unbluff.engine.model import Model, view
from unbluff.engine.requests import Request, Result, Task
from unbluff.engine.sampler import ModelOutput, Rule
from unbluff.engine.scheduler import Scheduler

__all__ = [
    "Engine",
    "Identity",
    "Model",
    "ModelOutput",
    "ModelSource",
    "Request",
    "Result",
    "Rule",
    "Scheduler",
    "Task",
    "load_model",
    "view",
]
