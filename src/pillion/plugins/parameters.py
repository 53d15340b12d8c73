"""The tracked arrays that monitors call weights."""

from typing import Any

from pillion.frameworks import registry
from pillion.plugins.view import RunView


def parameters(run: RunView) -> dict[str, Any]:
    """`run.weights()` without buffers, running statistics and optimizer state, and with tied tensors once."""
    weights = run.weights()
    frameworks = {name: framework for name, array in weights.items() if (framework := registry.of_array(array))}
    others = {
        path
        for framework in {each.name for each in frameworks.values()} - {"numpy"}
        for path in registry.extension(framework, "parameters").others(run.tracked)
    }
    found, seen = {}, set()
    for name, framework in frameworks.items():
        keys, identity = name.split("."), framework.identity(weights[name])
        if others.isdisjoint(".".join(keys[: end + 1]) for end in range(len(keys))) and identity not in seen:
            found[name] = weights[name]
            if framework.mutable:  # immutable arrays are shared by chance
                seen.add(identity)
    return found
