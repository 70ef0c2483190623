"""At which layer does a language model tell two concepts apart?

The public names are listed in `__init__.pyi`, and each loads on first use, so importing is quick. Sub-modules are
internal.
"""

from importlib.metadata import version

from lazy_loader import attach_stub

__version__ = version(__name__)
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
