"""Tensors that are more than their bytes, and torch's small constants."""

from typing import Any

import torch

from pillion.errors import Untrackable
from pillion.frameworks.adapter import MISSING, Adapter, Context, Planner, SavedObject, Thunk
from pillion.frameworks.torch import gradients, internals, tensors


class LeafAdapter(Adapter):
    """A tensor that trains outside any module."""

    kind = "torch.leaf"
    role = "weights"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def state(self, value: torch.Tensor, context: Context) -> Any:
        return value.detach()

    def with_extras(self, value: torch.Tensor, context: Context) -> tuple[Any, Any]:
        extras = {"parameter": isinstance(value, torch.nn.Parameter), **gradients.training_state({"": value})}
        if (scored := context.hooks_of("torch").scored.get(id(value))) is not None:
            return scored, {**extras, "trained": value.detach()}
        return self.state(value, context), extras

    def epoch_start(self, value: Any, context: Context) -> Any:
        return MISSING

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        state = saved.extras.get("trained", saved.state)
        if not (isinstance(live, torch.Tensor) and live.is_leaf):
            live = planner.plan_anew(state, live)()
            live = torch.nn.Parameter(live) if saved.extras["parameter"] else live
        values = planner.plan(state, live.detach())
        training = gradients.plan_training_state(saved.extras, {"": live}, planner)

        def restore() -> torch.Tensor:
            adopt(live, values())
            training()
            return live

        return restore


def adopt(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a tensor that others refer to new values, which may have another shape or dtype."""
    if tensor.layout is not torch.strided:
        tensor.detach().copy_(values)
    elif tensors.identity(tensor) != tensors.identity(values):
        tensor.data = values.to(tensor.device)


class SparseAdapter(Adapter):
    kind = "torch.sparse"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.layout is not torch.strided

    def state(self, value: torch.Tensor, context: Context) -> Any:
        value = value.detach()
        if value.layout is torch.sparse_coo:
            indices, values = internals.sparse_parts(value)
            arrays = {"indices": indices, "values": values, "coalesced": value.is_coalesced()}
        elif value.layout is torch.sparse_csr:
            arrays = {"rows": value.crow_indices(), "columns": value.col_indices(), "values": value.values()}
        else:
            raise Untrackable(f"has the layout {value.layout}. Track a dense, COO or CSR tensor")
        return {"size": list(value.shape), **arrays}

    def epoch_start(self, value: Any, context: Context) -> Any:
        return MISSING

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        state = planner.plan_anew(saved.state, MISSING)

        def restore() -> torch.Tensor:
            parts = state()
            try:
                if "indices" in parts:
                    arguments, coalesced = (parts["indices"], parts["values"], parts["size"]), parts["coalesced"]
                    return torch.sparse_coo_tensor(*arguments, is_coalesced=coalesced, check_invariants=True)
                return torch.sparse_csr_tensor(
                    parts["rows"], parts["columns"], parts["values"], parts["size"], check_invariants=True
                )
            except RuntimeError as error:
                raise planner.mismatch("was saved as a sparse tensor that torch refuses") from error

        return restore


class ConstantAdapter(Adapter):
    kind = "torch.constant"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return isinstance(value, torch.dtype | torch.device)

    def state(self, value: Any, context: Context) -> Any:
        return str(value)

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        dtype = vars(torch).get(saved.state.removeprefix("torch."))
        value = dtype if isinstance(dtype, torch.dtype) else live
        try:
            value = value if self.accepts(value) else torch.device(saved.state)
        except RuntimeError as error:
            raise planner.mismatch(f"was saved as {saved.state[:60]!r}, which this torch does not know") from error
        return lambda: value
