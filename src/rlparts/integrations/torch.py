"""Batches as PyTorch tensors."""

from typing import Any

import numpy as np

from rlparts.nest import container_kind, keys_of, list_shape, pack, values_of
from rlparts.replay.storage.fields import is_numeric
from rlparts.validation import as_array, check_flag, import_extra, invalid

import_extra("torch", "torch")
import torch  # noqa: E402


def to_torch(
    batch: Any, device: torch.device | str | None = None, *, keep_float64: bool = False
) -> Any:
    """Return `batch` in the same containers, with a tensor for each field of numbers.

    Args:
        batch: A `Batch`, or any nest of arrays, tensors and numbers.
        device: Where the tensors go. None leaves arrays on the CPU, and tensors where they are.
        keep_float64: Keep float64, which otherwise becomes float32, as networks expect.

    Returns:
        The same nest. Where its dtype stays, a tensor on the CPU shares its array's memory, unless
        that is read-only or reversed. A tensor keeps its graph. Text, None and other objects are
        left as they are.

    Raises:
        ValidationError: An array holds a float64 value that is too large for float32.
    """
    narrow = keep_float64 is False or not check_flag("keep_float64", keep_float64)
    return _convert("batch", batch, device, narrow)


def _convert(path: str, value: Any, device: Any, narrow: bool) -> Any:
    """Return a tensor for numbers, the converted parts of a container, or else `value` itself."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        tensor = _from_array(path, value, narrow)
    else:
        kind = container_kind(value)
        if kind and not (value and list_shape(path, value)):  # A list of numbers is one field.
            keys = keys_of(value)
            parts = zip(keys, values_of(value, keys), strict=True)
            return pack(kind, keys, [_convert(f"{path}.{k}", v, device, narrow) for k, v in parts])
        if isinstance(value, torch.Tensor):
            tensor = value.float() if narrow and value.dtype is torch.float64 else value
        elif kind or is_numeric(value):
            tensor = _from_array(path, value, narrow)
        else:
            return value
    return tensor if device is None else tensor.to(device)


def _from_array(path: str, value: Any, narrow: bool) -> torch.Tensor:
    array = as_array(path, value)
    if narrow and array.dtype.char in "dg":
        try:
            with np.errstate(over="raise"):
                array = array.astype(np.float32)
        except FloatingPointError:
            remedy = "Pass keep_float64=True."
            raise invalid(path, "values that float32 holds", "larger ones", remedy) from None
    try:
        return torch.from_numpy(array if array.flags.behaved else array.copy())
    except ValueError:  # Just as a tensor cannot be read-only, it cannot run backwards.
        return torch.from_numpy(array.copy())
    except TypeError:  # torch has no longdouble.
        return torch.from_numpy(array.astype(np.float64))
