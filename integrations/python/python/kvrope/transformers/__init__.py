"""A quantised cache for transformers' models, and attention that reads it where it lies."""

import transformers
from packaging.version import Version

# The steps of `generate` are reached by names that change between releases.
if not (5, 17) <= Version(transformers.__version__).release[:2] <= (5, 27):
    raise ImportError(f"kvrope supports transformers 5.17 to 5.27, not {transformers.__version__}")

from kvrope.transformers._cache import StaticCache
from kvrope.transformers._model import disable, enable

__all__ = ["StaticCache", "disable", "enable"]
