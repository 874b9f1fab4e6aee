"""See, or clear, the decoded images that runs share."""

from dataclasses import dataclass

from selftaught.commands import command
from selftaught.commands.options import CacheOptions
from selftaught.data.cache import cache_folder, cap, shrink_to, stores


@dataclass(frozen=True)
class Cache:
    """The result of `cache`."""

    folder: str
    stores: int
    bytes: int
    cap: float  # bytes
    freed: int


@command(CacheOptions)
def cache(options: CacheOptions) -> Cache:
    """Measure the cache, or empty it. Clearing loses nothing: images are decoded again when a run needs them."""
    freed = shrink_to(0) if options.clear else 0
    sizes = [size for size in stores().values() if size]
    return Cache(str(cache_folder()), len(sizes), sum(sizes), cap(), freed)
