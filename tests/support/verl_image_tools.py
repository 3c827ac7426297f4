"""A tool for verl's tool loop that answers with an image, and a parser that always calls it."""

import json

from support.tiny_vlm import picture
from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse


@function_tool
def look(seed: int) -> ToolResponse:
    """Take a picture.

    Args:
        seed: Which one.
    """
    return ToolResponse(text="Here.", image=[picture(seed, 30, 17)])


@ToolParser.register("always_look")
class AlwaysLook(ToolParser):
    @property
    def stop_token_ids(self):
        return list(range(2, 60))  # so that a turn is short

    async def extract_tool_calls(self, responses_ids, tools=None):
        return "", [FunctionCall(name="look", arguments=json.dumps({"seed": sum(responses_ids)}))]
