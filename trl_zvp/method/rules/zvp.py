"""The RL-ZVP formula (arXiv 2509.21880)."""

import torch

from trl_zvp.errors import require_choice
from trl_zvp.method.responses import Responses
from trl_zvp.method.rules import row_wise

SHAPINGS = ("asymmetric", "symmetric", "constant")
ENTROPY_PEAKS = ("response", "running")
SETTINGS = ("zvp_alpha", "zvp_positive_weight", "zvp_negative_weight", "zvp_shaping", "zvp_entropy_peak")


@row_wise
def zvp(batch: Responses) -> torch.Tensor:
    """`(B, T)`: GRPO's advantage, which is 0 where every reward ties, plus the shaped term."""
    options = {name.removeprefix("zvp_"): getattr(batch.settings, name) for name in SETTINGS}
    return batch.grpo[:, None] + zvp_advantages(batch.entropy, batch.mask, batch.signs, **options)


def zvp_advantages(
    entropy: torch.Tensor,
    mask: torch.Tensor,
    signs: torch.Tensor,
    *,
    alpha: float = 0.1,
    positive_weight: float = 1.0,
    negative_weight: float = 1.0,
    shaping: str = "asymmetric",
    entropy_peak: str = "response",
) -> torch.Tensor:
    """The term that RL-ZVP adds to GRPO's advantage: `alpha * H` if all right, `-alpha * (max H - H)` if all wrong.

    Args:
        entropy: `(B, T)` entropy of the current policy at each token, in nats.
        mask: `(B, T)`, non-zero at trained tokens.
        signs: `(B,)`: +1 in an all-right group, -1 in an all-wrong group, else 0.
        alpha: Scale of the term.
        positive_weight: Multiplies `alpha` in all-right groups.
        negative_weight: Multiplies `alpha` in all-wrong groups.
        shaping: `"asymmetric"` as above, `"symmetric"` for +H and -H, or `"constant"` for +1 and -1.
        entropy_peak: Take the maximum over the whole `"response"`, or the `"running"` one up to each token.

    Returns:
        `(B, T)`, without gradient, and 0 at tokens that are not trained.
    """
    require_choice("shaping", shaping, SHAPINGS)
    require_choice("entropy_peak", entropy_peak, ENTROPY_PEAKS)
    entropy, untrained, signs = entropy.detach(), mask == 0, signs[:, None]

    reward = penalty = torch.ones_like(entropy) if shaping == "constant" else entropy
    if shaping == "asymmetric":
        own = entropy.masked_fill(untrained, -torch.inf)
        peak = own.amax(dim=1, keepdim=True) if entropy_peak == "response" else own.cummax(dim=1).values
        penalty = peak - entropy

    shaped = alpha * torch.where(signs > 0, positive_weight * reward, -negative_weight * penalty)
    # A side that is off gets 0 even where the entropy is NaN, as it is before the forward pass.
    on = (signs > 0) & (alpha * positive_weight != 0) | (signs < 0) & (alpha * negative_weight != 0)
    return shaped.masked_fill(untrained | ~on, 0.0)
