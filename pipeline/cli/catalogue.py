"""Finds the commands, each of which is a module of `pipeline.commands`."""

import ast
import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

import pipeline.commands


def command_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(pipeline.commands.__path__)]


def find_command(name: str) -> ModuleType:
    return importlib.import_module(f"pipeline.commands.{name}")


def summary(name: str) -> str:
    """Return the first line of a command's help, without the cost of importing the command."""
    source = Path(*pipeline.commands.__path__, f"{name}.py").read_text("utf-8")
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
