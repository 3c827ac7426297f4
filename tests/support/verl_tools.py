"""A tool for verl's tool loop, and a parser that finds a call of it in whatever a random model says."""

import json

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool


@function_tool
def count(text: str) -> str:
    """Count characters.

    Args:
        text: What to count.
    """
    return f"{len(text)} characters"


@ToolParser.register("any_text")
class AnyText(ToolParser):
    @property
    def stop_token_ids(self):
        return list(range(2, 60))  # so that a turn is short

    async def extract_tool_calls(self, responses_ids, tools=None):
        text = self.tokenizer.decode(responses_ids)
        return "", [FunctionCall(name="count", arguments=json.dumps({"text": text}))]
