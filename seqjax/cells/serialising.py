"""`jax.export` can serialise a function only if it has names for the tuples that go in and out."""

import sys

import jax


def register_tuples(package: str) -> None:
    """Registers the named tuples of a module, and of those below it that have been imported."""
    for name, module in list(sys.modules.items()):
        for kind in vars(module).values() if f"{name}.".startswith(f"{package}.") else ():
            if isinstance(kind, type) and issubclass(kind, tuple) and kind.__module__ == name:
                jax.export.register_namedtuple_serialization(kind, serialized_name=f"{name}.{kind.__name__}")
