"""Weight formats: the tensors that stand for a linear layer's weight, and how to multiply by them.

What `encode` returns is all that a layer needs, and is the same on every device. So it is also the saved form.
"""

from .base import Encoded, EncodedWeight, WeightFormat, product_dtype
from .float8 import Fp8, MxFp8
from .integer import Int4Weights, Int8, Int8Weights

__all__ = ["FORMATS", "Encoded", "EncodedWeight", "WeightFormat", "product_dtype"]

FORMATS: dict[str, WeightFormat] = {x.name: x for x in (Int8(), Fp8(), MxFp8(), Int8Weights(), Int4Weights())}
