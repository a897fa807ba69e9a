"""Multinomial logistic regression, for a frozen backbone."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from trajkern.core.progress import progress_bar

_MAX_STEPS = 200


def fit_linear(features: Tensor, columns: Tensor, class_count: int, progress: bool) -> tuple[Tensor, Tensor]:
    """(W, b) for raw features. Gradients must be enabled.

    The penalty is scikit-learn's at C = 1, on features centred and scaled as a whole to unit variance.
    """
    centre = features.mean(0)
    spread = (features - centre).square().mean().sqrt().clamp_min(1e-12)
    inputs = (features - centre) / spread
    weight = inputs.new_zeros(class_count, inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(class_count, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_MAX_STEPS, tolerance_grad=1e-4, history_size=10, line_search_fn="strong_wolfe"
    )
    with progress_bar("Fitting the head", " steps", progress) as bar:

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = cross_entropy(linear(inputs, weight, bias), columns) + weight.square().sum() / (2 * len(inputs))
            value.backward()
            bar.update()
            return value.detach()

        optimiser.step(loss)
    # The rows sum to 0 but for rounding, which ViM's pseudo-inverse would amplify.
    raw_weight = (weight - weight.mean(0)).detach() / spread
    return raw_weight, (bias - bias.mean()).detach() - raw_weight @ centre
