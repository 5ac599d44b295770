"""Run and fine-tune unmodified PyTorch models beyond memory."""

from ._errors import Error, OverBudget, Unsupported
from ._store import Stats, Store
from ._tensor import Stored

__all__ = ["Error", "OverBudget", "Stats", "Store", "Stored", "Unsupported"]
