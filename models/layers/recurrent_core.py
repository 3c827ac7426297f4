"""What a recurrent block hands to an executor."""

from typing import Protocol

from torch.nn import Module

from megaroll.models.parallel.collectives import Group
from megaroll.models.state import Recurrent
from megaroll.ops.recurrence import Recurrence


class RecurrentCore(Protocol):
    tp_group: Group

    @property
    def state(self) -> Recurrent: ...

    @property
    def recurrence(self) -> Recurrence: ...

    @property
    def weight_holders(self) -> tuple[Module, ...]:
        """The submodules whose weights `recurrence` has. No executor calls them."""
