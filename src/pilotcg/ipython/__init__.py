"""Jupyter kernels under pilotcg. As an IPython extension, it stops the running cell at a memory warning, and says why."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.ipython.extension import MemoryInterrupt, load_ipython_extension

__all__ = ["MemoryInterrupt", "load_ipython_extension"]


def __getattr__(name: str) -> object:
    """A kernel's supervisor imports this package too, and stays small without the extension."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(__import__(f"{__name__}.extension", fromlist=[name]), name)
