"""Methods modify next-token scores. A spec names them, and a `MethodPipeline` applies them to a model."""

from unbluff.methods.base import Contrast, Difference, Edit, Method, Penalty, Query, Steering, find_method
from unbluff.methods.cd import CD
from unbluff.methods.dola import DoLa
from unbluff.methods.icd import ICD
from unbluff.methods.iti import ITI
from unbluff.methods.learned import Learned
from unbluff.methods.pipeline import MethodPipeline
from unbluff.methods.pli import PLI
from unbluff.methods.prompts import Prompt
from unbluff.methods.sh2 import SH2
from unbluff.methods.spec import format_spec, parse_spec

__all__ = [
    "CD",
    "ICD",
    "ITI",
    "PLI",
    "SH2",
    "Contrast",
    "Difference",
    "DoLa",
    "Edit",
    "Learned",
    "Method",
    "MethodPipeline",
    "Penalty",
    "Prompt",
    "Query",
    "Steering",
    "find_method",
    "format_spec",
    "parse_spec",
]
