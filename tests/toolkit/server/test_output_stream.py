import asyncio

import pytest

from megaroll import SamplingParams
from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers.request import Request
from megaroll.engines.frontend.outputs import Cursor
from megaroll.server.messages import FinishStats, GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.web.bodies import HttpError


@pytest.mark.parametrize(
    ("failure", "status"),
    [(Failure(FailureKind.INTERNAL, "Out of memory."), 500), (Failure(FailureKind.STRUCTURE, "The step failed."), 400)],
)
def test_the_status_follows_the_kind_of_a_failure_and_not_its_message(failure, status):
    params = SamplingParams()
    request = Request(request_id=0, prompt=None, sampling_params=params)
    request.close("error", failure)
    stream = OutputStream(0, GenerationRequest(prompts=[[1]], params=params), {0: 1})
    stream.add(Cursor(request, 0).advance(), FinishStats("0", 0.0, 0.0))
    with pytest.raises(HttpError, match=failure.message) as raised:
        asyncio.run(stream.results())
    assert raised.value.status == status
