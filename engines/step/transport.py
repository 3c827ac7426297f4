"""The messages of a step between the ranks of one replica."""

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.engines.step.model_input import ModelInput
from megaroll.engines.step.routed_experts import Routes
from megaroll.engines.step.sampler import ModelOutput
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import collectives
from megaroll.models.parallel.mailbox import Mailbox
from megaroll.models.parallel.ranks import HIDDEN, MODEL_INPUT, MODEL_OUTPUT, ROUTES


class Transport:
    """The input goes from the leader to all, hidden states from stage to stage, and the output back to the leader."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._ranks = model.ranks
        self._followers = [rank for rank in self._ranks.replica if rank != self._ranks.leader]

    def broadcast_input(self, model_input: ModelInput | None) -> None:
        """On the leader. None dismisses the followers."""
        if self._followers:
            self._ranks.send(model_input, self._followers, MODEL_INPUT)

    def receive_input(self) -> ModelInput | None:
        return self._ranks.receive(self._ranks.leader, MODEL_INPUT)

    def send_hidden(self, hidden: Tensor) -> None:
        mailbox = self._mailbox(self._ranks.me, self._neighbour(+1))
        if mailbox is not None and mailbox.put(_bytes_of(hidden.contiguous())):
            return
        # A copy, since the stage's next step overwrites its result, perhaps before this one has left.
        self._ranks.send_tensor(hidden.clone(), self._neighbour(+1), self._model.pg_collection.pp)

    def receive_hidden(self, num_tokens: int) -> Tensor:
        model = self._model
        hidden = torch.empty(num_tokens, model.config.hidden_size, dtype=model.activation_dtype, device=model.device)

        def copy(message: memoryview) -> None:
            _bytes_of(hidden)[:] = message

        def receive() -> None:
            dist.recv(hidden, self._neighbour(-1), model.pg_collection.pp)

        if (mailbox := self._mailbox(self._neighbour(-1), self._ranks.me)) is None:
            receive()
        else:
            mailbox.get(copy, receive)
        return hidden

    def send_routes(self, routes: Routes) -> None:
        """Those of this stage and the earlier ones. They reach the leader with the step's output."""
        self._ranks.send(routes, [self._neighbour(+1)], ROUTES)

    def receive_routes(self) -> Routes:
        return self._ranks.receive(self._neighbour(-1), ROUTES)

    def send_output(self, output: ModelOutput) -> None:
        self._ranks.send(output, [self._ranks.leader], MODEL_OUTPUT)

    def receive_output(self) -> ModelOutput:
        return self._ranks.receive(self._ranks.sampler, MODEL_OUTPUT)

    def _mailbox(self, sender: int, receiver: int) -> Mailbox | None:
        # Virtual stages pass hidden states through torch as well, so one message may have an end on either path.
        if self._model.device.type != "cpu" or self._model.virtual_stage_starts:
            return None
        return self._ranks.shared_memory.mailboxes.get((sender, receiver, HIDDEN))

    def _neighbour(self, direction: int) -> int:
        group = self._model.pg_collection.pp
        return dist.get_global_rank(group, collectives.rank_in(group) + direction)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
