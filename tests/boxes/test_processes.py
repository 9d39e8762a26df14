"""Boxes across processes: their names, saved programs, caches and distributed training."""

from common import python

LAYERS = """
import fxkit, numpy as np, torch

@fxkit.wrap
def gate(x, other=None, scale=1.0):
    return x.sigmoid() * scale if other is None else x * other

@fxkit.wrap
def ranks(x):
    return torch.from_numpy(np.argsort(x.numpy()))

class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
"""


def test_names_do_not_depend_on_what_ran_before(tmp_path):
    (tmp_path / "layers.py").write_text(LAYERS)
    script = """
        import torch, layers
        forms = [lambda x: layers.gate(x), lambda x: layers.gate(x, x)][::%d]
        programs = [torch.export.export(layers.Model(f), (torch.ones(3),)) for f in forms]
        print(sorted(str(n.target) for p in programs for n in p.graph.nodes))
    """
    names = python(tmp_path, script % 1)
    assert "gate" in names and names == python(tmp_path, script % -1)


def test_a_saved_program_loads_in_a_new_process(tmp_path):
    (tmp_path / "layers.py").write_text(LAYERS)
    python(
        tmp_path,
        """
        import fxkit, torch, layers
        for name in "gate", "ranks":
            program = torch.export.export(layers.Model(getattr(layers, name)), (torch.ones(3),))
            fxkit.save(program, f"{name}.pt2")
        """,
    )
    python(
        tmp_path,
        """
        import sys, fxkit, pytest, torch
        x = torch.tensor([2.0, 0.0, 1.0])
        with pytest.raises(fxkit.FxkitError, match="layers"):
            fxkit.load("gate.pt2")
        assert "layers" not in sys.modules
        import layers
        program = fxkit.load("gate.pt2")
        assert any("gate" in str(node.target) for node in program.graph.nodes)
        torch.testing.assert_close(program.module()(x), x.sigmoid())
        assert fxkit.load("ranks.pt2").module()(x).tolist() == [1, 2, 0]
        """,
    )


def test_the_compile_cache_never_serves_an_old_backward(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    script = """
        import fxkit, torch
        @fxkit.wrap(name="edited::f")
        def f(x): return %s
        x = torch.full((2,), 3.0, requires_grad=True)
        torch.compile(fxkit.lower(fxkit.trace(lambda x: f(x).sum() + x.sum()), (x,)))(x).backward()
        print(x.grad[0].item())
    """
    bodies = "x.detach() * 2", "x * 2", "x * x", "x.repeat(3)"
    printed = [python(tmp_path, script % body).strip() for body in bodies]
    assert printed == ["1.0", "3.0", "7.0", "4.0"]


def test_two_processes_get_the_gradient_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = f"""
        import copy, fxkit, torch, torch.distributed as dist, torch.multiprocessing as mp
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel

        class Block(torch.nn.Sequential):
            pass

        def block_by_block(model):
            for block in model:
                fully_shard(block)
            return fully_shard(model)

        def lowered(model, x):
            return fxkit.lower(fxkit.trace(model, leaves=Block), (x,))

        def wrapped(model, x):
            return torch.nn.Sequential(*map(fxkit.wrap, model))

        def check(rank, make, engine, compiled):
            torch.manual_seed(0)
            blocks = [Block(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(2)]
            alone, x = torch.nn.Sequential(*blocks), torch.randn(2, 3, 4)
            model, boxes = make(copy.deepcopy(alone), x[0]), []

            def backend(module, inputs):
                boxes.extend(filter(None, map(fxkit.box_of, module.graph.nodes)))
                return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

            parallel = engine(model)  # It must outlive backward.
            torch.compiler.reset()
            run = torch.compile(parallel, backend=backend) if compiled else parallel
            run(x[rank]).mean().backward()
            alone(x).mean().backward()
            assert bool(boxes) == compiled
            for name, parameter in model.named_parameters():
                whole = getattr(parameter.grad, "full_tensor", lambda: parameter.grad)()
                torch.testing.assert_close(whole, alone.get_parameter(name).grad)
            print("same", flush=True)

        def work(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
            for engine in DistributedDataParallel, fully_shard:
                check(rank, lowered, engine, compiled=False)
                check(rank, lowered, engine, compiled=True)
                check(rank, wrapped, engine, compiled=True)
            check(rank, wrapped, block_by_block, compiled=True)
            dist.destroy_process_group()

        if __name__ == "__main__":
            mp.spawn(work, nprocs=2)
    """
    assert python(tmp_path, script).count("same") == 14


def test_boxes_from_one_factory_are_told_apart_in_a_new_process(tmp_path):
    factory = """
        import pathlib, pickle, fxkit, torch
        def gated(activation):
            return fxkit.wrap(lambda x: activation(x) * x)
        parts = torch.sigmoid, torch.tanh, torch.nn.ELU(1.0), torch.nn.ELU(2.0)
        boxes, x = list(map(gated, parts)), -torch.ones(1)
        file, step = pathlib.Path("graph.pickle"), lambda x: [box(x) for box in boxes]
    """
    python(tmp_path, factory + "    file.write_bytes(pickle.dumps(fxkit.trace(step, (x,))))")
    check = "    torch.testing.assert_close(pickle.loads(file.read_bytes())(x), step(x))"
    python(tmp_path, factory + check)
