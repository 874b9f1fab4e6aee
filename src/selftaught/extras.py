"""Optional libraries."""

import importlib.util

from selftaught.errors import require


def need_extra(extra: str, *modules: str) -> None:
    """Raise a `UserError` that says what to install, unless the `modules` of an optional extra are present."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    require(not missing, f"This needs the {extra} extra. Install it with: pip install {' '.join(missing)}")
