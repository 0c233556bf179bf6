"""Rebuilding an ONNX graph node by node."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class GraphEditor:
    """Collects a new node list and new constants, which `commit` puts into the model.

    Attributes:
        nodes: The new nodes, in topological order.
        constants: The initializers by name.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._outputs = model.graph, set[str]()
        self.nodes: list[onnx.NodeProto] = []
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def add_constant(self, name: str, values: np.ndarray) -> str:
        """Add an initializer unless `name` exists, and return `name`."""
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(values, name)
        return name

    def add_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        """Append a node unless one with this `output` was added before, and return `output`."""
        if output not in self._outputs:
            self._outputs.add(output)
            self.nodes.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def add_subgraph(self, text: str, inputs: list[str], outputs: list[str]) -> None:
        """Inline a graph in ONNX's text syntax, unless these `outputs` were added before."""
        if outputs[0] in self._outputs:
            return
        self._outputs.update(outputs)
        template = onnx.parser.parse_graph(text)
        parameters = (value.name for value in (*template.input, *template.output))
        arguments = dict(zip(parameters, inputs + outputs, strict=True))
        _rename_values(template, arguments, f"{outputs[0]}/")
        self.constants.update({tensor.name: tensor for tensor in template.initializer})
        self.nodes += template.node

    def commit(self) -> None:
        """Replace the model's nodes, and drop the initializers that they do not use."""
        used_names = {name for node in self.nodes for name in node.input}
        del self._graph.node[:], self._graph.initializer[:]
        self._graph.node.extend(self.nodes)
        self._graph.initializer.extend(t for n, t in self.constants.items() if n in used_names)


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return a node's attributes as Python values."""
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def _rename_values(graph: onnx.GraphProto, arguments: dict[str, str], prefix: str) -> None:
    def rename(name: str) -> str:
        return name and arguments.get(name, prefix + name)

    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = rename(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = [*map(rename, node.input)], [*map(rename, node.output)]
        node.name = node.output[0]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_values(attribute.g, arguments, prefix)
