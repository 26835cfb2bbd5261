"""The converters, a module for each family. Importing this package registers them all."""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    import_module(f".{_family.name}", __name__)
