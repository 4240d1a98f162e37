"""Query handlers: what a site computes, before `SiteRequestHandler` adds noise and masks."""

import importlib
import pkgutil

from lgmf_client.handlers.context import handle_query

# Importing a module registers its handlers.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["handle_query"]
