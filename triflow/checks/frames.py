"""Tell pandas objects from other input, without importing pandas.

pandas takes a third as long to import as torch, and a flow that is given tensors never needs it.
"""

import sys
from typing import Any


def is_pandas(value: Any, *class_names: str) -> bool:
    """Whether a value is of one of these classes of pandas, such as "Series".

    Examples:
        >>> import pandas as pd
        >>> is_pandas(pd.Series([1]), "Series", "DataFrame"), is_pandas([1], "Series")
        (True, False)
    """
    pandas = sys.modules.get("pandas")  # Until it is imported, none of its objects can exist.
    return any(isinstance(value, getattr(pandas, name, ())) for name in class_names)
