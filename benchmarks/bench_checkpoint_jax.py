"""Saving and restoring a tree of JAX arrays, beside Orbax."""

import functools
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import saving
from measuring import Target, column, in_turns, record, scratch, sized, timed


def gpt2_with_adam():
    shapes, generator = sized(saving.gpt2_shapes(), saving.gpt2_shapes()[1:14]), np.random.default_rng(0)
    return {kind: [jax.numpy.array(generator.random(shape, np.float32)) for shape in shapes] for kind in "wmv"}


def with_pillion(state, root):
    def step(s):
        s.count += 1

    things, size = {"state": state, "count": jax.numpy.zeros(())}, sum(each.nbytes for each in jax.tree.leaves(state))
    with saving.emptied(root / "one") as folder:
        return saving.first_save(folder, things, step, idle=size / 3e8) | saving.restore(folder, things)


def with_orbax(checkpointer, state, root):
    with saving.emptied(root / "one") as folder:
        began = time.perf_counter()
        checkpointer.save(folder / "state", state)
        blocked = time.perf_counter() - began
        checkpointer.wait_until_finished()
        durable = time.perf_counter() - began
        saving.drop_from_cache(folder)
        restore = timed(lambda: jax.block_until_ready(checkpointer.restore(folder / "state", state)))
    return {"blocked": blocked, "durable": durable, "restore": restore}


if __name__ == "__main__":
    state = gpt2_with_adam()
    with scratch() as root, ocp.StandardCheckpointer() as checkpointer:
        contenders = {"pillion": with_pillion, "Orbax async": functools.partial(with_orbax, checkpointer)}
        turns = {name: functools.partial(each, state, root.resolve()) for name, each in contenders.items()}
        samples = in_turns(turns, sized(3, 1))
    record("Save GPT-2 with Adam in JAX: loop blocked", column(samples, "blocked"), Target(1, "Orbax async"))
    record("In JAX: until durable", column(samples, "durable"), Target(1, "Orbax async"))
    record("In JAX: verified restore, cold cache", column(samples, "restore"))
