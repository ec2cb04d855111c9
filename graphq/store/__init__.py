"""Models as .graphq files, state dicts and pickles."""

from typing import TYPE_CHECKING

from graphq.caching import lazy_names

if TYPE_CHECKING:
    from graphq.store.files import save
    from graphq.store.loading import load
else:
    __getattr__ = lazy_names(__name__, {"load": ".loading", "save": ".files"})
