"""What works without a box works with one: writes, sharding, subclasses and training tools."""

import copy

import pytest
import torch
import torch.nn.functional as F
from common import gradient, python, skip_on_old_torch
from graphs import custom_ops
from stages import compiled
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fxkit


def count(name, graph):
    return sum(name in operator for operator in custom_ops(graph))


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8))


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(Block(), Block())

    def forward(self, x):
        return super().forward(x).sum()


# Writes in place.


def test_a_write_under_inductor_does_not_copy_the_tensor():
    @fxkit.wrap
    def store(cache, position, row):
        cache.index_copy_(0, position, row)
        return row * 2, cache[:8]

    def model(cache, position, row):
        before = cache[:8].sum()
        doubled, head = store(cache, position, row)
        return before, doubled + head.sum()

    step = torch.compile(model, fullgraph=True)
    cache, position, row = torch.zeros(4096, 256), torch.tensor([3]), torch.ones(1, 256)
    with torch.no_grad():
        step(cache, position, row)
        with torch.profiler.profile(profile_memory=True) as profile:
            before, result = step(cache, position + 1, row)
    assert (cache.sum(), before, result[0, 0]) == (512, 256, 514)
    assert max(event.cpu_memory_usage for event in profile.events()) < cache.nbytes // 10


@torch.no_grad()
def test_inductor_reads_a_tensor_before_a_box_writes_to_it():
    def advance(positions, length):
        length.add_(1)
        return positions * 2

    def model(advance, first, second):
        positions = (torch.arange(4) + first).unsqueeze(0)
        return advance(positions, first), advance(positions, second)

    def run(model, advance):
        lengths = torch.tensor(3), torch.tensor(3)
        return model(advance, *lengths), lengths

    step = torch.compile(model, fullgraph=True)
    assert_close(run(step, fxkit.wrap(advance)), run(model, advance))


def test_an_exported_write_does_not_copy_the_tensor():
    class Store(nn.Module):
        def forward(self, cache, position, row):
            return store(cache, position, row) + 1

    store = fxkit.wrap(lambda cache, position, row: cache.index_copy_(0, position, row)[0] * 2)
    cache, position, row = torch.zeros(4096, 256), torch.tensor([0]), torch.ones(1, 256)
    program = torch.export.export(Store(), (cache, position, row))
    module = program.module()
    with torch.profiler.profile(profile_memory=True) as profile:
        assert_close(module(cache, position, row), torch.full((256,), 3.0))
    assert max(event.cpu_memory_usage for event in profile.events()) < cache.nbytes // 10
    program.run_decompositions().module()(cache, position + 1, row)
    assert cache.sum() == 512


@torch.no_grad()
def test_a_write_to_more_tensors_than_a_schema_has_arguments():
    box = fxkit.wrap(lambda parts: [part.add_(1) for part in parts] and None)
    parts = [torch.zeros(1) for _ in range(70)]
    compiled(lambda parts: box(parts))(parts)
    assert_close(parts, [torch.ones(1)] * 70)


# Several devices.


def test_sharded_boxes_and_collectives_on_two_ranks(tmp_path):
    script = """
        import copy, os, fxkit, torch, torch.distributed as dist
        from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
        from torch import nn
        from torch._dynamo.backends.common import aot_autograd
        from torch.distributed.tensor import Replicate, Shard, init_device_mesh, parallel
        from torch.testing import assert_close

        class Norm(nn.RMSNorm):
            pass

        class Gated(nn.Module):
            def __init__(self):
                super().__init__()
                self.gate, self.up = nn.Linear(8, 16, False), nn.Linear(8, 16, False)
                self.down = nn.Linear(16, 8, False)

            def forward(self, x):
                return self.down(self.gate(x).sigmoid() * self.up(x))

        def sharded(rank):
            torch.manual_seed(0)
            model, x = nn.Sequential(Norm(8), Gated()), torch.randn(2, 4, 8)
            reference, names = copy.deepcopy(model), []
            parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), {
                "0": parallel.SequenceParallel(),
                "1": parallel.PrepareModuleInput(
                    input_layouts=Shard(1), desired_input_layouts=Replicate()
                ),
                "1.gate": parallel.ColwiseParallel(),
                "1.up": parallel.ColwiseParallel(),
                "1.down": parallel.RowwiseParallel(),
            })
            reference(x).square().sum().backward()

            def step(function):
                model.zero_grad()
                with torch.profiler.profile() as profile:
                    function(x.chunk(2, 1)[rank].contiguous()).square().sum().backward()
                for got, want in zip(model.parameters(), reference.parameters()):
                    assert_close(got.grad.full_tensor(), want.grad, rtol=1e-4, atol=1e-5)
                sent = [event.name for event in profile.events() if "gloo:" in event.name]
                return len(sent), [weight.grad.placements for weight in model.parameters()]

            def see(module, inputs):
                names.extend(str(node.target) for node in module.graph.nodes)
                return make_boxed_func(module)

            unboxed = step(model)
            # The default partitioner leaves what precedes a collective in the backward graph too.
            min_cut = min_cut_rematerialization_partition
            backend = aot_autograd(fw_compiler=see, partition_fn=min_cut)
            with fxkit.Registry(Norm, Gated):
                boxed = torch.compile(model, backend=backend, fullgraph=True)
                step(boxed)
                assert step(boxed) == unboxed and unboxed[0]
            for name in "Norm", "Norm_backward", "Gated", "Gated_backward":
                assert sum(f".{name}." in target for target in names) == 1, names

        @fxkit.wrap
        def total(x, other, group):
            dist.all_reduce(x, group=group)
            return other * 2

        def model(x, group):
            y = x + 1
            total(y, x, group)
            return y * 2

        def run(rank):
            store = "file://" + os.path.abspath("store")
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
            sharded(rank)
            step = torch.compile(model, backend="aot_eager", fullgraph=True)
            for group in None, dist.group.WORLD:
                assert step(torch.ones(2) * rank, group).tolist() == [6, 6]
            dist.destroy_process_group()

        if __name__ == "__main__":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.multiprocessing.spawn(run, nprocs=2)
            print("right")
    """
    assert python(tmp_path, script).strip() == "right"


def test_the_default_device_reaches_the_body():
    ramp, ones = (
        fxkit.wrap(lambda x: x + torch.arange(4)),
        fxkit.wrap(lambda x: torch.ones(x.shape)),
    )
    function = compiled(lambda x: (ramp(x), ones(x)))
    for device in "meta", "cpu":
        with torch.device(device):
            assert [result.device.type for result in function(torch.ones(4))] == [device] * 2


def test_a_fake_on_the_wrong_device_is_reported():
    box = fxkit.wrap(lambda x: x.sin())
    box.register_fake(lambda x: torch.empty(x.shape, device="meta"))
    with pytest.raises(fxkit.LoweringError, match="on device cpu.*on device meta"):
        compiled(lambda x: box(x))(torch.ones(4))


# Bodies and subclasses.


def half(x):
    return x[: int(x.shape[0] * 0.5)].clone()


def flexible(x):
    return flex_attention(*[x.view(1, 1, -1, 16)] * 3)


def conditional(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


@pytest.mark.filterwarnings("ignore:flex_attention")
@pytest.mark.parametrize("body", [half, flexible, conditional])
def test_a_body_that_compiles_without_a_box(body):
    box, seen = fxkit.wrap(body), []
    step = compiled(lambda x: box(x), seen, dynamic=body is half)
    for x in torch.randn(8, 16), torch.randn(12, 16):
        assert_close(step(x), body(x))
    assert count(body.__name__, seen[0]) == 1
    if body is conditional:
        skip_on_old_torch("cannot differentiate torch.cond in a box")
        assert_close(gradient(step, x), gradient(body, x))


@pytest.mark.parametrize("has_own_backward", [False, True])
def test_transforms_of_a_box_inside_compiled_code(has_own_backward):
    box, x = fxkit.wrap(lambda x: x.sin().sum()), torch.randn(3, 2)
    if has_own_backward:
        box.register_backward(lambda grad, x: grad * x.cos() * 2)

    def slopes(x):
        return torch.vmap(torch.func.grad(lambda x: box(x)))(x)

    assert_close(compiled(slopes)(x), x.cos() * (1 + has_own_backward))


class Turned(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        func = torch.cos if func is torch.sin else func
        return super().__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("route", ["compiled", "lowered"])
def test_a_tensor_subclass_keeps_its_overrides(route):
    box, x = fxkit.wrap(lambda x: torch.sin(x)), torch.zeros(1).as_subclass(Turned)

    def model(x):
        return torch.sin(box(x + 1))

    plain = (torch.zeros(1),)
    if route == "compiled":  # In torch 2.13, aot_eager takes no such subclass, box or not.
        function = torch.compile(model, backend="eager", fullgraph=True)
    else:
        function = fxkit.lower(fxkit.trace(model, plain))
    assert type(function(x)) is Turned and function(x).item() == model(x).item()


class Int8(torch.Tensor):
    """A quantised weight that knows ``linear`` and little else."""

    @staticmethod
    def __new__(cls, levels, scale):
        return cls._make_wrapper_subclass(cls, levels.shape, dtype=scale.dtype)

    def __init__(self, levels, scale):
        self.levels, self.scale = levels, scale

    def __repr__(self):
        return "Int8()"

    def __tensor_flatten__(self):
        return ["levels", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, meta, size, stride):
        return cls(inner["levels"], inner["scale"])

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(args[0], args[1].levels * args[1].scale, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(func(args[0].levels), func(args[0].scale))
        raise NotImplementedError(f"Int8 has no {func}")


@pytest.mark.parametrize("route", ["compiled", "lowered"])
def test_a_quantised_weight_inside_a_box(route):
    model, x, seen = nn.Sequential(fxkit.wrap(Block())), torch.randn(3, 8), []
    weight = Int8(torch.randint(-9, 9, (16, 8), dtype=torch.int8), torch.rand(16, 1))
    model[0][0].weight = nn.Parameter(weight, requires_grad=False)
    if route == "lowered":
        seen.append(fxkit.lower(fxkit.trace(model, (x,))))
    function = seen[0] if seen else compiled(model, seen)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_close(function(x), model(x))
    assert_close(gradient(function, x), gradient(model, x))
    assert count("Block", seen[0]) == 1


@torch.no_grad()
def test_weights_that_a_hook_loads_for_each_call():
    class Offloaded(nn.Linear):
        def forward(self, x):
            self.weight = nn.Parameter(torch.ones(4, 4))
            try:
                return super().forward(x)
            finally:
                self.weight = nn.Parameter(torch.empty(4, 4, device="meta"))

    model = nn.Sequential(fxkit.wrap(Offloaded(4, 4, bias=False, device="meta"), effects=True))
    fxkit.box_of(model[0]).register_fake(lambda module, x: torch.empty_like(x))
    assert_close(compiled(model)(torch.ones(2, 4)), torch.full((2, 4), 4.0))


# Training tools.


def flops(function, **options):
    with FlopCounterMode(display=False, **options) as counter:
        function()
    return counter.get_total_flops()


def test_flops_are_counted_inside_an_operator_or_by_its_formula():
    model, x = Model(), torch.randn(4, 8)
    with fxkit.Registry(Block):
        graphs, program = fxkit.aot_graphs(model, (x,)), torch.export.export(model, (x,))
    exported, node = program.module(), next(filter(fxkit.box_of, program.graph.nodes))
    formula = {node.target.overloadpacket: lambda *shapes, **options: 7}
    with torch.inference_mode():
        assert flops(lambda: exported(x)) == flops(lambda: model(x))
        assert flops(lambda: exported(x), custom_mapping=formula) == 14
    assert flops(lambda: graphs.step(x)) == flops(lambda: model(x).backward())


@pytest.mark.parametrize(("policy", "products"), [("MUST_SAVE", 4), ("PREFER_RECOMPUTE", 8)])
def test_a_checkpoint_policy_decides_about_a_lowered_operator(policy, products):
    model, x = Model(), torch.randn(4, 8, requires_grad=True)
    reference = copy.deepcopy(model)
    lowered = fxkit.lower(fxkit.trace(model, (x,), leaves=Block))

    def choose(context, operator, *args, **kwargs):
        return checkpoint.CheckpointPolicy[policy if "Block" in str(operator) else "MUST_RECOMPUTE"]

    def step():
        model.zero_grad()
        checkpoint.checkpoint(
            lowered,
            x,
            use_reentrant=False,
            context_fn=lambda: checkpoint.create_selective_checkpoint_contexts(choose),
        ).backward()

    step()
    with torch.profiler.profile() as profile:
        step()
    reference(x).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert [event.name for event in profile.events()].count("aten::addmm") == products
