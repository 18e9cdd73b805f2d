"""Shrinks a model to one block of each kind, and remembers how to get the whole back."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .blocks import Block, find_blocks, with_outputs
from .execution import infer_shapes
from .graph import Graph, Node
from .wiring import Source, Wiring, is_from_previous


@dataclass(frozen=True)
class Instance:
    """A block of the original. It has only names: its operators are those of its kind."""

    name: str
    kind: int
    """The index of the folded block that stands for it."""
    in_backbone: bool
    inputs: Mapping[str, Source]
    nodes: Sequence[str]
    tensors: Sequence[str]


@dataclass(frozen=True)
class Folded:
    graph: Graph
    blocks: Sequence[Block]
    """Those of `graph`: the first of each kind, under its own names."""
    instances: Sequence[Instance]
    nodes: Mapping[str, str]
    """From each node of the original to one of `graph`."""
    tensors: Mapping[str, str]
    """The same for tensors, inputs and weights among them."""
    _templates: Sequence[Block]
    _original_ends: Graph
    """The original's inputs, weights and outputs, with no nodes."""

    @property
    def backbone(self) -> list[Instance]:
        return [each for each in self.instances if each.in_backbone]

    def shapes(self, batch: int) -> dict[str, tuple[int, ...]]:
        """Of every tensor of the original, inferred on the folded graph alone."""
        inferred = infer_shapes(self.graph, batch)
        return {name: inferred[folded] for name, folded in self.tensors.items()}

    def unfold(self) -> Graph:
        specs = {name: self.graph.specs[folded] for name, folded in self.tensors.items()}
        return replace(self._original_ends, nodes=list(self._unfolded_nodes()), specs=specs)

    def _unfolded_nodes(self) -> Iterator[Node]:
        for instance in self.instances:
            template = self._templates[instance.kind]
            names = dict(zip([*template.inputs, *template.tensors], [*instance.inputs, *instance.tensors], strict=True))
            for node, name in zip(template.nodes, instance.nodes, strict=True):
                yield replace(node.renamed(names), name=name, modules=())


def fold(graph: Graph, marks: Mapping[int, Hashable] | None = None) -> Folded:
    """Blocks of the backbone, counted from 0, fold together only if they have equal marks or none."""
    blocks = find_blocks(graph)
    wiring = Wiring(graph, blocks)
    kinds: dict[Hashable, int] = {}
    templates: list[Block] = []
    kept, instances, nodes = [], [], dict[str, str]()
    tensors = {name: name for name in graph.specs}
    stand_ins: dict[str, str] = {}
    """What the folded graph reads in place of each tensor that it lacks."""
    ends, position = {*graph.inputs, *graph.weights}, 0

    for index, block in enumerate(blocks):
        identity = (wiring.kind(index), (marks or {}).get(position)) if block.in_backbone else index
        position += block.in_backbone
        kind = kinds.setdefault(identity, len(kinds))
        sources = dict(zip(block.inputs, wiring.sources[index], strict=True))
        names = [node.name for node in block.nodes]
        instances.append(Instance(block.name, kind, block.in_backbone, sources, names, block.tensors))
        if kind == len(templates):
            templates.append(block)
            kept.append(replace(block, nodes=[node.renamed(stand_ins) for node in block.nodes]))
        else:
            template = templates[kind]
            twins = dict(zip(block.tensors, template.tensors, strict=True))
            for name, twin in zip(block.inputs, template.inputs, strict=True):
                if name in ends and twin in ends and sources[name].role == "own":
                    twins[name] = twin
            tensors |= twins
            read_next = blocks[index + 1].inputs if index + 1 < len(blocks) else graph.outputs
            bypass = _bypass(graph, block, sources, read_next)
            stand_ins |= twins | {name: stand_ins.get(earlier, earlier) for name, earlier in bypass.items()}
        nodes |= {name: node.name for name, node in zip(names, templates[kind].nodes, strict=True)}

    outputs = list(dict.fromkeys(stand_ins.get(name, name) for name in graph.outputs))
    folded = Graph(
        [name for name in graph.inputs if name not in stand_ins],
        [name for name in graph.weights if name not in stand_ins],
        [node for block in kept for node in block.nodes],
        outputs,
        {name: spec for name, spec in graph.specs.items() if name not in stand_ins},
        graph.batch,
    )
    # A block keeps its outputs even if only dropped blocks read them, so that it is still checked.
    kept = with_outputs(kept, [*outputs, *(name for block in templates for name in block.outputs)])
    return Folded(folded, kept, instances, nodes, tensors, templates, replace(graph, nodes=(), specs={}))


def unfolded(graph: Graph) -> Folded:
    """Cut into blocks, with every one kept."""
    return fold(graph, {position: position for position in range(len(graph.nodes))})


def _bypass(graph: Graph, block: Block, sources: Mapping[str, Source], read_next: Sequence[str]) -> dict[str, str]:
    """A dropped block hands on what it was handed, where the shapes allow. That keeps the others in one chain."""
    handed = sorted((name for name in sources if is_from_previous(sources[name])), key=sources.__getitem__)
    bypass: dict[str, str] = {}
    for name in block.outputs:
        alike = [each for each in handed if graph.specs[each] == graph.specs[name]]
        if alike and name in read_next:
            handed.remove(bypass.setdefault(name, alike[0]))
    return bypass
