"""Parses CUDA C++ with tree-sitter into its declarations: what each defines, and what it uses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

_NAMES = {"identifier", "type_identifier", "field_identifier", "namespace_identifier"}
_TYPES = {"struct_specifier", "class_specifier", "union_specifier", "enum_specifier"}
_ON_DEVICE = re.compile(r"\(\(device\)\)|\b(__device__|constexpr)\b")
_KERNEL = re.compile(r"\(\(global\)\)|\b__global__\b")


def text_of(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def _walk(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack += node.named_children[::-1]


def _declarators(node: Node | None) -> Iterator[Node]:
    """From the outermost down to the name, as in `*f(int)`, `f(int)` and `f`."""
    while node:
        yield node
        unnamed = node.type in ("reference_declarator", "parenthesized_declarator")
        inner = node.named_children[-1] if unnamed and node.named_children else None
        node = node.child_by_field_name("declarator") or inner


def _path(name: Node) -> list[str]:
    """The parts of `a::b<T>::c`, without template arguments."""
    parts = [name.child_by_field_name(x) for x in ("scope", "name")]
    if not any(parts):
        return [text_of(name)]
    return [word for part in parts if part for word in _path(part)]


def _inner(node: Node) -> Node:
    while node.type == "template_declaration" and node.named_children:
        node = node.named_children[-1]
    return node


class Function(NamedTuple):
    path: tuple[str, ...]  # its namespaces and classes, and then its name
    parameters: str  # their types
    is_template: bool
    kind: str  # "device", "kernel", "host" or "method"
    row: int
    namespaces: tuple[str, ...]  # the lines that open those around it

    def __str__(self) -> str:
        return f"{'::'.join(self.path)}{'<...>' * self.is_template}({self.parameters})"


def _parameter_type(node: Node) -> str:
    """Without its name and its default."""
    text, start = node.text or b"", node.start_byte
    declarators = list(_declarators(node.child_by_field_name("declarator")))
    default = node.child_by_field_name("default_value")
    text = text[: default.start_byte - start].rstrip(b" =\n") if default else text
    if declarators and (name := declarators[-1]).type == "identifier":
        text = text[: name.start_byte - start] + text[name.end_byte - start :]
    return " ".join(text.decode().replace("__restrict__", "").split())


def _head(node: Node) -> str:
    """All before a function's body."""
    body = node.child_by_field_name("body")
    return (node.text or b"")[: body and body.start_byte - node.start_byte].decode()


@dataclass(eq=False)
class Declaration:
    node: Node
    scope: tuple[str, ...]  # the names of its namespaces
    openings: tuple[str, ...]  # the lines that open them, and `extern "C" {`

    @cached_property
    def uses(self) -> set[str]:
        return {text_of(x) for x in _walk(self.node) if x.type in _NAMES}

    @cached_property
    def bodies(self) -> list[Node]:
        """Of the functions that it defines."""
        functions = (x for x in _walk(self.node) if x.type == "function_definition")
        return [body for x in functions if (body := x.child_by_field_name("body"))]

    @cached_property
    def defines(self) -> set[str] | None:
        """The names by which other code may need it. None if any code may."""
        node, names = _inner(self.node), set[str]()
        declared = [list(_declarators(x)) for x in node.children_by_field_name("declarator")]
        if node.type == "function_definition" and not _ON_DEVICE.search(_head(node)):
            return names
        if _KERNEL.search(_head(node)) or node.type == "template_instantiation":
            return names
        if node.type == "preproc_call":
            return None if "pack" in text_of(node) else names
        if node.type == "using_declaration":
            is_namespace = "namespace" in text_of(node).split()
            return None if is_namespace else {_path(node.named_children[-1])[-1]}
        if node.type == "ERROR":
            return {text_of(x) for x in _walk(node) if x.type in _NAMES}
        for *_, name in declared:
            *scope, last = _path(name)
            if last.startswith(("operator", "~")) and not last.isidentifier():
                return set(scope[-1:]) or None
            names.add(last)
        for part in (node, node.child_by_field_name("type")):
            if part and (part is node or part.type in _TYPES and part.child_by_field_name("body")):
                names.update(_path(x)[-1] for x in part.children_by_field_name("name"))
                if part.type == "enum_specifier":
                    enumerators = (x for x in _walk(part) if x.type == "enumerator")
                    names.update(text_of(x.child_by_field_name("name")) for x in enumerators)
        return names

    def functions(self) -> Iterator[Function]:
        return self._functions(self.node, self.scope, in_class=False)

    def _functions(self, outer: Node, scope: tuple[str, ...], in_class: bool) -> Iterator[Function]:
        node = _inner(outer)
        if node.type.endswith("declaration"):
            node = node.child_by_field_name("type") or node
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        if node.type in _TYPES and name and body:
            for member in body.named_children:
                yield from self._functions(member, (*scope, _path(name)[-1]), in_class=True)
        declarators = list(_declarators(node.child_by_field_name("declarator")))
        heads = (x for x in declarators if x.type == "function_declarator")
        lists = [x.child_by_field_name("parameters") for x in heads]
        if node.type == "function_definition" and lists and lists[-1]:
            head = _head(node)
            other = "device" if _ON_DEVICE.search(head) else "host"
            kind = "kernel" if _KERNEL.search(head) else other
            kind = "method" if in_class and "static" not in head.split() else kind
            types = ", ".join(
                _parameter_type(x) for x in lists[-1].named_children if x.type != "comment"
            )
            path = (*scope, *_path(declarators[-1]))
            namespaces = tuple(x for x in self.openings if "namespace" in x)
            yield Function(
                path, types, outer != _inner(outer), kind, node.start_point.row, namespaces
            )


def parse_cuda(text: str) -> list[Declaration]:
    def within(
        block: Node, scope: tuple[str, ...], openings: tuple[str, ...]
    ) -> Iterator[Declaration]:
        for node in block.named_children:
            body = node.child_by_field_name("body")
            if node.type in ("namespace_definition", "linkage_specification") and body:
                name = re.findall(r"\w+", text_of(node.child_by_field_name("name")))
                inside = (*scope, *name), (*openings, " ".join(_head(node).split()) + " {")
                if body.type == "declaration_list":
                    yield from within(body, *inside)
                else:
                    yield Declaration(body, *inside)
            elif node.type.startswith("preproc_if") or node.type == "preproc_else":
                yield from within(node, scope, openings)
            elif node.type != "comment":
                yield Declaration(node, scope, openings)

    root = Parser(Language(tree_sitter_cuda.language())).parse(text.encode()).root_node
    return list(within(root, (), ()))


def device_functions(source: str) -> list[str]:
    """Their names, in the order of the source."""
    functions = (x for declaration in parse_cuda(source) for x in declaration.functions())
    return ["::".join(x.path) for x in functions if x.kind == "device"]
