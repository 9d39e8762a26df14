"""Each way of capturing a case whose model calls boxes. The judge compares it with eager."""

import pickle

import methods
import torch
from graphs import aot_backend, custom_ops, inductor_backend
from judge import judge

import fxkit


def kept(module):
    assert custom_ops(module), "every box has dissolved"


def compile_with(model, backend=aot_backend, **options):
    graphs = []

    def see(graph):
        graphs.append(graph)
        kept(graphs[0])

    return torch.compile(model, backend=backend(see), fullgraph=True, **options)


def lowered(case):
    module = fxkit.lower(fxkit.trace(case.model, case.first.args, case.first.kwargs))
    kept(module)
    return module


def exported(case):
    case.recomputes = False  # Export drops a checkpoint.
    program = methods._export(case)
    kept(program.graph_module)
    return program


STAGES = {
    "lowered": lowered,
    "lowered_compiled": lambda case: compile_with(lowered(case)),
    "compiled": lambda case: compile_with(case.model),
    "dynamic": lambda case: compile_with(case.model, dynamic=True),
    "inductor": lambda case: compile_with(case.model, inductor_backend),
    "exported": lambda case: exported(case).module(),
    "pickled": lambda case: pickle.loads(pickle.dumps(lowered(case))),
}


def compiled(function, seen=None, **options):
    """``function`` through AOTAutograd, with its graphs appended to ``seen``."""
    see = (lambda graph: None) if seen is None else seen.append
    return torch.compile(function, backend=aot_backend(see), fullgraph=True, **options)


def verdict(build, stage):
    torch.compiler.reset()
    return judge(build, STAGES[stage])
