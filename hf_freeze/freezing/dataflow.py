"""Find which of a module's children feed a given child, by reading the source of its `forward`.

Registration order cannot tell: OPT registers its final norm before its layers, and BART its embedding norm after
them. Running the model is no option either: its weights may be sharded or on the meta device, and a vision tower runs
only on an image. So values are followed through the syntax tree instead, and nothing is executed.

The given child is called the target. In this code the target `layers` is fed by `embed`, and not by `norm`:

    hidden = self.embed(ids)      # hidden comes from {embed}
    for layer in self.layers:     # layer is a part of the target
        hidden = layer(hidden)    # the target is called, so what its inputs come from feeds it
    return self.norm(hidden)
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import nn

# Reading these from a tensor or a module passes on none of its values.
_METADATA_ATTRIBUTES = frozenset({"config", "device", "dtype", "ndim", "shape", "size", "training"})
_METADATA_FUNCTIONS = frozenset({"len", "isinstance", "hasattr"})
# These return their arguments' own items: an item of enumerate(self.layers) still holds a layer.
_ITERATING_FUNCTIONS = frozenset({"enumerate", "zip", "list", "reversed", "islice"})
# These put their arguments into the list or dict that they are called on.
_MUTATING_METHODS = frozenset({"append", "extend", "insert", "setdefault", "update"})


@dataclass(frozen=True)
class _Value:
    """What is known about a variable or an expression."""

    sources: frozenset[str] = frozenset()  # the children that it was computed from
    is_target: bool = False  # the target child itself, or a part of it, and not a result of calling it

    def as_data(self) -> "_Value":
        """Return a value that has the same sources, but is not the target."""
        return _Value(self.sources)


_NOTHING = _Value()


def _merge(values: Iterable[_Value]) -> _Value:
    """Return a value that may be any of these."""
    sources: set[str] = set()
    is_target = False
    for value in values:
        sources |= value.sources
        is_target |= value.is_target
    return _Value(frozenset(sources), is_target)


def children_feeding(module: nn.Module, target: str) -> set[str] | None:
    """Return the names of the children and parameters whose results reach `target`; None if the code does not tell."""
    if isinstance(module, nn.Sequential):
        names = [name for name, _ in module.named_children()]
        return set(names[: names.index(target)])
    reader = _ModuleReader(module, target)
    reader.read_function(type(module).forward, _NOTHING)
    if not reader.reached_target:
        return None
    return reader.feeders - {target}


@lru_cache(maxsize=512)
def _parse_method(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """Return a method's syntax tree. None if it has no source, or no `self` parameter."""
    try:
        source = textwrap.dedent(inspect.getsource(function))
        node = ast.parse(source).body[0]
    except (OSError, TypeError, SyntaxError, IndexError):
        return None
    if isinstance(node, ast.FunctionDef) and node.args.args:
        return node
    return None


def _is_name(node: ast.AST, names: Container[str]) -> bool:
    """Whether the node is a bare name, and one of these."""
    return isinstance(node, ast.Name) and node.id in names


class _ModuleReader:
    """Reads one module's `forward` and the methods that it calls, and collects what feeds the target."""

    def __init__(self, module: nn.Module, target: str) -> None:
        self.module_class = type(module)
        self.target = target
        # The names of the module's own parameters and direct children.
        self.members = {name for name, _ in module.named_parameters(recurse=False)}
        for path, _ in module.named_modules(remove_duplicate=False):
            if path:
                self.members.add(path.partition(".")[0])
        self.feeders: set[str] = set()
        self.reached_target = False
        self.used: set[str] = set()  # the members that the code has mentioned so far
        self.used_before_loop: set[str] | None = None  # `used` as the outermost loop began; None outside a loop
        self.call_stack: list[Callable[..., Any]] = []

    def read_function(self, function: object, arguments: _Value) -> _Value:
        """Read a method's body and return its result. One that cannot be read passes its arguments on."""
        arguments = arguments.as_data()
        if not callable(function):
            return arguments
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or function in self.call_stack:
            return arguments
        node = _parse_method(function)
        if node is None:
            return arguments
        self.call_stack.append(function)
        body = _FunctionReader(self, node, arguments)
        body.read_statements(node.body)
        self.call_stack.pop()
        return body.returned

    def record_target_call(self, inputs: _Value) -> None:
        """Record that the target is called with these inputs."""
        self.reached_target = True
        # What first runs inside the loop over the layers sits between them, and does not come before them.
        used_earlier = self.used if self.used_before_loop is None else self.used_before_loop
        self.feeders |= inputs.sources & used_earlier

    def inherited_method(self, name: str) -> Callable[..., Any] | None:
        """Return what `super().name` means: the first definition in the MRO that is not being read already."""
        for base in self.module_class.__mro__:
            method = vars(base).get(name)
            if callable(method) and inspect.unwrap(method) not in self.call_stack:
                return method
        return None


class _FunctionReader:
    """Follows values through one function body. Variables only ever gain sources, which covers every branch at once."""

    def __init__(self, reader: _ModuleReader, node: ast.FunctionDef, arguments: _Value) -> None:
        self.reader = reader
        self.self_name = node.args.args[0].arg
        # Arguments are not matched to parameters: each parameter may be any of them.
        self.variables = {arg.arg: arguments for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        self.returned = _NOTHING

    def read_statements(self, statements: Iterable[ast.AST]) -> None:
        """Update the variables and the returned value for each statement in turn."""
        for node in statements:
            if isinstance(node, ast.Assign):
                value = self._evaluate(node.value)
                for destination in node.targets:
                    self._assign(destination, value)
            elif isinstance(node, (ast.AugAssign, ast.AnnAssign)):
                self._assign(node.target, self._evaluate(node.value))
            elif isinstance(node, ast.For):
                self._read_loop(node)
            elif isinstance(node, ast.Return):
                self.returned = _merge([self.returned, self._evaluate(node.value)])
            elif isinstance(node, ast.expr):
                self._evaluate(node)
            elif not isinstance(node, (ast.FunctionDef, ast.Raise, ast.Assert)):
                # Such as if, with and try: read every part.
                self.read_statements(ast.iter_child_nodes(node))

    def _read_loop(self, node: ast.For) -> None:
        is_outermost = self.reader.used_before_loop is None
        if is_outermost:
            self.reader.used_before_loop = set(self.reader.used)
        self._assign(node.target, self._evaluate(node.iter))
        self.read_statements(node.body)
        if is_outermost:
            self.reader.used_before_loop = None

    def _assign(self, destination: ast.AST, value: _Value) -> None:
        """Add the value's sources to every variable on the left of an assignment."""
        if isinstance(destination, ast.Name):
            previous = self.variables.get(destination.id, _NOTHING)
            self.variables[destination.id] = _merge([value, previous])
        elif isinstance(destination, (ast.Tuple, ast.List)):
            for element in destination.elts:
                self._assign(element, value)
        elif isinstance(destination, (ast.Subscript, ast.Attribute, ast.Starred)):
            # After `x[i] = value`, x holds the value's data.
            self._assign(destination.value, value.as_data())

    def _evaluate(self, node: ast.AST | None) -> _Value:
        """Return what an expression is computed from, and record any call of the target in it."""
        if node is None or self._is_self(node):
            return _NOTHING
        if isinstance(node, ast.Name):
            return self.variables.get(node.id, _NOTHING)
        if isinstance(node, ast.Attribute):
            return self._evaluate_attribute(node)
        if isinstance(node, ast.Call):
            return self._evaluate_call(node)
        if isinstance(node, ast.Subscript):
            container = self._evaluate(node.value)
            index = self._evaluate(node.slice)
            return _merge([container, index.as_data()])

        # Anything else is computed from all its parts. `:=` and comprehensions bind their variables first.
        if isinstance(node, ast.NamedExpr):
            self._assign(node.target, self._evaluate(node.value))
        for generator in getattr(node, "generators", ()):
            self._assign(generator.target, self._evaluate(generator.iter))
        merged = _merge(self._evaluate(child) for child in ast.iter_child_nodes(node))
        if isinstance(node, (ast.BinOp, ast.Compare, ast.UnaryOp)):
            return merged.as_data()
        return merged

    def _is_self(self, node: ast.AST) -> bool:
        return _is_name(node, [self.self_name])

    def _evaluate_attribute(self, node: ast.Attribute) -> _Value:
        if node.attr in _METADATA_ATTRIBUTES:
            return _NOTHING
        if not self._is_self(node.value):
            return self._evaluate(node.value)
        if node.attr in self.reader.members:
            self.reader.used.add(node.attr)
            return _Value(frozenset({node.attr}), is_target=node.attr == self.reader.target)
        declared = inspect.getattr_static(self.reader.module_class, node.attr, None)
        if isinstance(declared, property):
            return self.reader.read_function(declared.fget, _NOTHING)
        return _NOTHING

    def _evaluate_call(self, node: ast.Call) -> _Value:
        function = node.func
        arguments = [self._evaluate(argument) for argument in node.args]
        arguments += [self._evaluate(keyword.value) for keyword in node.keywords]
        inputs = _merge(arguments)
        first_is_target = bool(arguments) and arguments[0].is_target

        if _is_name(function, _METADATA_FUNCTIONS):
            return _NOTHING
        if _is_name(function, _ITERATING_FUNCTIONS):
            return inputs
        if isinstance(function, ast.Attribute):
            method = self._own_method(function)
            if method is not None and not first_is_target:
                return self.reader.read_function(method, inputs)
            # A trailing underscore marks torch's in-place methods.
            if function.attr in _MUTATING_METHODS or function.attr.endswith("_"):
                self._assign(function.value, inputs.as_data())

        callee = self._evaluate(function)
        # A layer is either called, or handed with its inputs to a function such as checkpoint() that calls it.
        if callee.is_target or (first_is_target and len(arguments) > 1):
            self.reader.record_target_call(inputs)
        # The result of `wrap(layer)` stands for the layer.
        wraps_target = first_is_target and len(arguments) == 1 and isinstance(function, ast.Name)
        return _Value(callee.sources | inputs.sources, is_target=wraps_target)

    def _own_method(self, function: ast.Attribute) -> Callable[..., Any] | None:
        """Return the method that `super().name` means, or `self.name` unless every nn.Module has it. Else None."""
        receiver = function.value
        if isinstance(receiver, ast.Call) and _is_name(receiver.func, ["super"]):
            return self.reader.inherited_method(function.attr)
        if not self._is_self(receiver) or hasattr(nn.Module, function.attr):
            return None
        declared = inspect.getattr_static(self.reader.module_class, function.attr, None)
        return declared if inspect.isfunction(declared) else None
