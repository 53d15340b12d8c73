"""Looks at the script's functions and classes, whose annotations may name what only a type checker imports."""

import inspect
import sys
from typing import Any

if sys.version_info >= (3, 14):  # it evaluates annotations when they are asked for, and by default raises then
    from annotationlib import Format, ForwardRef

    def of(function: Any) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def annotations(owner: Any) -> dict[str, Any]:
        """One that cannot be resolved is text, as it would be in quotes."""
        found = inspect.get_annotations(owner, format=Format.FORWARDREF)
        return {name: each.__forward_arg__ if isinstance(each, ForwardRef) else each for name, each in found.items()}

else:

    def of(function: Any) -> inspect.Signature:
        return inspect.signature(function)

    def annotations(owner: Any) -> dict[str, Any]:
        return inspect.get_annotations(owner)
