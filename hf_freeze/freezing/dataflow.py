"""Which of a module's children feed a given child, read from the source of its `forward`.

Registration order cannot tell: OPT registers its final norm before its layers, and BART its embedding norm after
them. Running the model is no option either: its weights may be sharded or on the meta device, and a vision tower runs
only on an image. So values are followed through the code instead, and nothing is executed.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import nn

# Reading these from a tensor or a module passes on none of its values.
_METADATA = frozenset({"config", "device", "dtype", "ndim", "shape", "size", "training"})
_MUTATORS = frozenset({"append", "extend", "insert", "setdefault", "update"})


@dataclass(frozen=True)
class _Value:
    sources: frozenset[str] = frozenset()  # the children that it was computed from
    is_target: bool = False  # the target child itself, or a part of it, and not a result of calling it


def _merge(values: Iterable[_Value]) -> _Value:
    listed = list(values)
    return _Value(frozenset().union(*(v.sources for v in listed)), any(v.is_target for v in listed))


def feeders(module: nn.Module, target: str) -> set[str] | None:
    """Names of the children and parameters whose results reach `target`; None if the code does not show it."""
    if isinstance(module, nn.Sequential):
        names = [name for name, _ in module.named_children()]
        return set(names[: names.index(target)])
    reader = _Reader(module, target)
    reader.run(type(module).forward, _Value())
    return reader.found - {target} if reader.reached_target else None


@lru_cache(maxsize=512)
def _parse(function: Callable[..., Any]) -> ast.FunctionDef | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError, IndexError):
        return None
    return node if isinstance(node, ast.FunctionDef) and node.args.args else None


class _Reader:
    def __init__(self, module: nn.Module, target: str) -> None:
        self.owner = type(module)
        self.target = target
        self.members = {name for name, _ in module.named_parameters(recurse=False)}
        self.members |= {name.partition(".")[0] for name, _ in module.named_modules(remove_duplicate=False) if name}
        self.found: set[str] = set()
        self.reached_target = False
        self.used: set[str] = set()
        self.used_before_loop: set[str] | None = None
        self.calls: list[Callable[..., Any]] = []

    def run(self, function: Any, arguments: _Value) -> _Value:
        function = inspect.unwrap(function) if callable(function) else None
        node = _parse(function) if inspect.isfunction(function) and function not in self.calls else None
        if node is None:
            return _Value(arguments.sources)
        self.calls.append(function)
        scope = _Scope(self, node, _Value(arguments.sources))
        scope.block(node.body)
        self.calls.pop()
        return scope.returned

    def enter_target(self, inputs: _Value) -> None:
        self.reached_target = True
        # What first runs inside the loop over the layers sits between them, and does not come before them.
        before = self.used if self.used_before_loop is None else self.used_before_loop
        self.found |= inputs.sources & before

    def inherited(self, name: str) -> Any:
        versions = (vars(base).get(name) for base in self.owner.__mro__)
        return next((v for v in versions if callable(v) and inspect.unwrap(v) not in self.calls), None)


class _Scope:
    """One function body. Variables only ever gain sources, which covers every branch at once."""

    def __init__(self, reader: _Reader, node: ast.FunctionDef, arguments: _Value) -> None:
        self.reader = reader
        self.self_name = node.args.args[0].arg
        self.variables = {arg.arg: arguments for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        self.returned = _Value()

    def block(self, statements: Iterable[ast.AST]) -> None:
        for node in statements:
            if isinstance(node, ast.Assign):
                value = self.value(node.value)
                for target in node.targets:
                    self.assign(target, value)
            elif isinstance(node, (ast.AugAssign, ast.AnnAssign)):
                self.assign(node.target, self.value(node.value))
            elif isinstance(node, ast.For):
                self.loop(node)
            elif isinstance(node, ast.Return):
                self.returned = _merge([self.returned, self.value(node.value)])
            elif isinstance(node, ast.expr):
                self.value(node)
            elif not isinstance(node, (ast.FunctionDef, ast.Raise, ast.Assert)):
                self.block(ast.iter_child_nodes(node))

    def loop(self, node: ast.For) -> None:
        outer = self.reader.used_before_loop
        self.reader.used_before_loop = set(self.reader.used) if outer is None else outer
        self.assign(node.target, self.value(node.iter))
        self.block(node.body)
        self.reader.used_before_loop = outer

    def assign(self, target: ast.AST, value: _Value) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = _merge([value, self.variables.get(target.id, _Value())])
        elif isinstance(target, (ast.Tuple, ast.List)):
            for element in target.elts:
                self.assign(element, value)
        elif isinstance(target, (ast.Subscript, ast.Attribute, ast.Starred)):
            self.assign(target.value, _Value(value.sources))

    def value(self, node: ast.AST | None) -> _Value:
        if node is None:
            return _Value()
        if isinstance(node, ast.Name):
            return _Value() if node.id == self.self_name else self.variables.get(node.id, _Value())
        if isinstance(node, ast.Attribute):
            return self.attribute(node)
        if isinstance(node, ast.Call):
            return self.call(node)
        if isinstance(node, ast.Subscript):
            return _merge([self.value(node.value), _Value(self.value(node.slice).sources)])
        if isinstance(node, ast.NamedExpr):
            self.assign(node.target, self.value(node.value))
        for generator in getattr(node, "generators", ()):
            self.assign(generator.target, self.value(generator.iter))
        merged = _merge(self.value(child) for child in ast.iter_child_nodes(node))
        return _Value(merged.sources) if isinstance(node, (ast.BinOp, ast.Compare, ast.UnaryOp)) else merged

    def is_self(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == self.self_name

    def attribute(self, node: ast.Attribute) -> _Value:
        if node.attr in _METADATA:
            return _Value()
        if not self.is_self(node.value):
            return self.value(node.value)
        if node.attr in self.reader.members:
            self.reader.used.add(node.attr)
            return _Value(frozenset({node.attr}), node.attr == self.reader.target)
        declared = inspect.getattr_static(self.reader.owner, node.attr, None)
        return self.reader.run(declared.fget, _Value()) if isinstance(declared, property) else _Value()

    def call(self, node: ast.Call) -> _Value:
        given = [self.value(arg) for arg in [*node.args, *(keyword.value for keyword in node.keywords)]]
        inputs, function = _merge(given), node.func
        if isinstance(function, ast.Name) and function.id in ("len", "isinstance", "hasattr"):
            return _Value()
        if isinstance(function, ast.Name) and function.id in ("enumerate", "zip", "list", "reversed", "islice"):
            return inputs
        if isinstance(function, ast.Attribute):
            method = self.method(function)
            if method is not None and not (given and given[0].is_target):
                return self.reader.run(method, inputs)
            if function.attr in _MUTATORS or function.attr.endswith("_"):
                self.assign(function.value, _Value(inputs.sources))
        callee = self.value(function)
        # A layer is either called, or handed to a function such as checkpoint() that calls it.
        if callee.is_target or (len(given) > 1 and given[0].is_target):
            self.reader.enter_target(inputs)
        wraps_target = len(given) == 1 and given[0].is_target and isinstance(function, ast.Name)
        return _Value(callee.sources | inputs.sources, wraps_target)

    def method(self, function: ast.Attribute) -> Any:
        receiver = function.value
        if isinstance(receiver, ast.Call) and isinstance(receiver.func, ast.Name) and receiver.func.id == "super":
            return self.reader.inherited(function.attr)
        if not self.is_self(receiver) or hasattr(nn.Module, function.attr):
            return None
        declared = inspect.getattr_static(self.reader.owner, function.attr, None)
        return declared if inspect.isfunction(declared) else None
