"""Stands in for the packages that a library imports but does not need to build a model."""

import abc
import importlib.abc
import importlib.machinery
import sys
import types


class Anything(abc.ABCMeta):
    """A class that can be subclassed, called, indexed and asked for any attribute."""

    def __getattr__(cls, name):
        return anything(name)

    def __getitem__(cls, item):
        return cls

    def __iter__(cls):
        raise TypeError(f"the stub {cls.__name__} is used for its value")

    def __call__(cls, *args, **kwargs):
        return cls


def anything(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Anything(name, (), {})


class StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = anything


def stub(packages):
    """From now on these packages, named in one string, are imported as stubs."""
    sys.meta_path.insert(0, StubFinder(packages.split()))
