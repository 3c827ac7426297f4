"""Tokenizers with the real chat templates that trl ships."""

from importlib.resources import files

from support.tiny_hf import tiny_tokenizer

PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "at": {"type": "array"},
}
FUNCTION = {"name": "weather", "description": "Forecast.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": 'Zürich "}"\nWest', "zip": "8000", "days": 3, "at": [1.5, None]}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
QUESTION = [{"role": "user", "content": "Weather?"}]


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_with(name, *special):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template(name)
    tokenizer.bos_token = "<|start|>"
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer
