"""Eager calls to the fused operators: NumPy arrays in and out, checked as Ascend checks them.

bfloat16 arrays use `ml_dtypes.bfloat16`.
"""

import numpy as np
import numpy.typing as npt

from opfuse.core.graph.facts import Array
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.linear_cross_entropy_loss_grad import LINEAR_CROSS_ENTROPY_LOSS_GRAD
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM, WHOLE_VOCABULARY
from opfuse.custom_ops.scale import SCALE
from opfuse.errors import OpfuseError

__all__ = [
    "fused_cross_entropy_loss_with_max_sum",
    "fused_linear_cross_entropy_loss_grad",
    "fused_linear_online_max_sum",
    "online_max_sum",
    "scale",
]


def _array(data: npt.ArrayLike | None, plain_dtype: npt.DTypeLike | None = np.float32) -> Array | None:
    """Arrays keep their dtype; Python numbers and lists take `plain_dtype`."""
    try:
        return None if data is None else np.asarray(data, None if hasattr(data, "dtype") else plain_dtype)
    except (TypeError, ValueError) as error:
        raise OpfuseError(f"expected an array of numbers: {error}") from error


def scale(
    x: npt.ArrayLike,
    scale: npt.ArrayLike,
    bias: npt.ArrayLike | None = None,
    axis: int = 1,
    num_axes: int = 1,
    scale_from_blob: bool = True,
) -> Array:
    """`x * scale + bias`, with scale and bias lying along x's axes from `axis` on."""
    data = _array(x)
    operands = (_array(each, None if data is None else data.dtype) for each in (scale, bias))
    return SCALE(data, *operands, axis=axis, num_axes=num_axes, scale_from_blob=scale_from_blob)[0]


def fused_cross_entropy_loss_with_max_sum(
    logits_max: npt.ArrayLike,
    sum_exp_logits: npt.ArrayLike,
    predicted_logits: npt.ArrayLike,
    vocab_parallel_logits: npt.ArrayLike | None = None,
    label_smoothing: float = 0.0,
) -> tuple[Array, Array | None]:
    """The loss of each row, and the softmax of the logits if they are given."""
    operands = logits_max, sum_exp_logits, predicted_logits, None, None, vocab_parallel_logits
    loss, *softmax = CROSS_ENTROPY_LOSS(*map(_array, operands), label_smoothing=label_smoothing)
    return loss, softmax[0] if softmax else None


def online_max_sum(
    logits: npt.ArrayLike,
    target: npt.ArrayLike,
    vocab_start_index: int = 0,
    vocab_end_index: int = WHOLE_VOCABULARY,
) -> tuple[Array, Array, Array]:
    """Each row's maximum, sum of `exp(logit - max)`, and target logit minus the maximum."""
    maximum, total, predicted = ONLINE_MAX_SUM(
        _array(logits),
        _array(target, None),
        vocab_start_index=vocab_start_index,
        vocab_end_index=vocab_end_index,
    )
    return maximum, total, predicted


def fused_linear_online_max_sum(
    input: npt.ArrayLike,
    weight: npt.ArrayLike,
    target: npt.ArrayLike,
    vocab_start_index: int,
    vocab_end_index: int,
    vocab_parallel_logits_out_flag: bool = False,
    bias: npt.ArrayLike | None = None,
) -> tuple[Array, Array, Array, Array, Array, Array | None]:
    """The statistics of `input @ weight.T + bias`, target_mask, masked_target, and the logits if asked for."""
    maximum, total, predicted, mask, local, *logits = LINEAR_ONLINE_MAX_SUM(
        _array(input),
        _array(weight),
        _array(target, None),
        _array(bias),
        vocab_start_index=vocab_start_index,
        vocab_end_index=vocab_end_index,
        vocab_parallel_logits_out_flag=vocab_parallel_logits_out_flag,
    )
    return maximum, total, predicted, mask, local, logits[0] if logits else None


def fused_linear_cross_entropy_loss_grad(
    grad: npt.ArrayLike,
    input: npt.ArrayLike,
    weight: npt.ArrayLike,
    target_mask: npt.ArrayLike,
    masked_target: npt.ArrayLike,
    logits_max: npt.ArrayLike | None = None,
    sum_exp_logits: npt.ArrayLike | None = None,
    softmax: npt.ArrayLike | None = None,
    bias: npt.ArrayLike | None = None,
) -> tuple[Array, Array, Array | None]:
    """The gradients of a head's input, its weight, and its bias if it has one."""
    of_input, of_weight, *of_bias = LINEAR_CROSS_ENTROPY_LOSS_GRAD(
        *map(_array, (grad, input, weight)),
        _array(target_mask, bool),
        _array(masked_target, None),
        *map(_array, (logits_max, sum_exp_logits, softmax, bias)),
    )
    return of_input, of_weight, of_bias[0] if of_bias else None
