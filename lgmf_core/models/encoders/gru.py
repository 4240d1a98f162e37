"""The temporal encoder of regional time series."""

import torch
from torch import Tensor, nn


class BiGRU(nn.Module):
    """A bidirectional GRU that equals `nn.GRU`, and is faster at these sizes.

        r, z = σ(Wᵢx + bᵢ + Wₕh + bₕ),  n = tanh(Wᵢₙx + bᵢₙ + r ⊙ (Wₕₙh + bₕₙ)),
        h_next = (1 − z) ⊙ n + z ⊙ h

    The batch is the last axis, so each gate is contiguous, and both directions share each step.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size

        def create_parameter(column_count: int) -> nn.Parameter:
            uniform = 2 * torch.rand(2, 3 * hidden_size, column_count) - 1
            return nn.Parameter(uniform * hidden_size**-0.5)

        self.input_weight, self.input_bias = create_parameter(input_size), create_parameter(1)
        self.state_weight, self.state_bias = create_parameter(hidden_size), create_parameter(1)

    def forward(self, sequences: Tensor) -> Tensor:
        """Map [step, input_size, batch] to both final states, [2 · hidden_size, batch]."""
        bidirectional = torch.stack([sequences, sequences.flip(0)], 1)
        split_sizes = [2 * self.hidden_size, self.hidden_size]
        state = sequences.new_zeros(2, self.hidden_size, sequences.shape[2])
        for step_input in bidirectional.unbind():
            from_input = torch.baddbmm(self.input_bias, self.input_weight, step_input)
            from_state = torch.baddbmm(self.state_bias, self.state_weight, state)
            input_gates, input_candidate = from_input.split(split_sizes, 1)
            state_gates, state_candidate = from_state.split(split_sizes, 1)
            reset, update = (input_gates + state_gates).sigmoid().chunk(2, 1)
            candidate = compute_tanh(input_candidate.addcmul(reset, state_candidate))
            state = torch.lerp(candidate, state, update)
        return state.flatten(0, 1)


def compute_tanh(values: Tensor) -> Tensor:
    """Return tanh(x) as 2σ(2x) − 1. On AMD processors, `torch.tanh` is several times slower."""
    return (2 * values).sigmoid_().mul(2).sub_(1)
