"""A CUDA graph reads its buffers when it is replayed, and not where the script captures it."""

import contextlib
import types

import torch

from tests.script.trying import start


def test_an_input_that_is_filled_after_the_capture_is_no_state_but_what_is_carried_on_is(path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", contextlib.nullcontext)

    def script(run):
        weights, inputs, in_graph, after_replay, after_capture = (torch.zeros(4) for _ in range(5))
        graph = types.SimpleNamespace(replay=lambda: None)

        def forward():
            return weights + inputs + in_graph + after_replay

        run.track(weights=weights)
        for step in run.steps(20):
            if step % 2 == 0:
                with torch.cuda.graph(graph):
                    output = forward()
                    in_graph.copy_(output)
                weights.add_(after_capture)
            inputs.normal_()
            after_capture.normal_()
            graph.replay()
            after_replay.copy_(output)

    warnings = " ".join(start(script, path).warnings)
    named = [name for name in ("inputs", "in_graph", "after_replay", "after_capture") if name in warnings]
    assert named == ["in_graph", "after_replay", "after_capture"]
