"""Triton 3.6's interpreter takes `int` of an array of one value for a loop's bounds, which NumPy 2.5 refuses."""

from typing import Any


def allow_new_numpy() -> None:
    """For the rest of this process."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patched(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched
