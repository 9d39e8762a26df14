"""Trace the smallest model of every torchvision and timm family, and judge it against eager.

    python benchmarks/sweep.py                  # about 140 families
    python benchmarks/sweep.py -k timm/vit      # those whose name contains this

Weights are random. Each model is traced at batch size 2, and its outputs are compared with eager's
at batch sizes 2 and 3.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

sys.path.insert(0, str(Path(__file__).parent / "corpus"))

import judge
import zoo
from case import Call, Case

import fxkit

KINDS = ("ok", "guarded", "refused", "wrong")
Build = Callable[[], Case]


def torchvision_families() -> Iterator[tuple[str, Callable[[], tuple[str, Build]]]]:
    families = collections.defaultdict(list)
    for name in torchvision.models.list_models():
        module = torchvision.models.get_model_builder(name).__module__
        families[module.removeprefix("torchvision.models.")].append(name)
    for family, names in families.items():
        yield f"torchvision/{family}", functools.partial(torchvision_case, family, names)


def torchvision_case(family: str, names: list[str]) -> tuple[str, Build]:
    def size(name: str) -> float:
        weights = torchvision.models.get_model_weights(name)
        return min((one.meta["num_params"] for one in weights), default=float("inf"))

    name, task = min(names, key=size), family.partition(".")[0]
    options = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    if family.endswith("rcnn"):
        options |= {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n_test": 8}
    elif family.endswith(("retinanet", "fcos")):
        options |= {"min_size": 96, "max_size": 128}
    make = functools.partial(torchvision.models.get_model, name, **options)
    if task == "detection":
        return name, zoo.entry(make, lambda second: Call([*images((3, 96, 96))(second).args[0]]))
    if task == "optical_flow":
        pair = images((3, 128, 128))
        return name, zoo.entry(make, lambda second: Call(*pair(second).args, *pair(second).args, 2))
    if task == "video":
        return name, with_first_fit(make, [(3, 8, 32, 32), (3, 16, 224, 224)])
    return name, with_first_fit(make, [(3, side, side) for side in (64, 224, 299)])


def timm_families() -> Iterator[tuple[str, Callable[[], tuple[str, Build]]]]:
    for family in timm.list_modules():
        if names := timm.list_models(module=family):
            yield f"timm/{family}", functools.partial(timm_case, names)


def timm_case(names: list[str]) -> tuple[str, Build]:
    def size(name: str) -> int:
        return sum(p.numel() for p in timm.create_model(name, device="meta").parameters())

    name = min(names, key=size)
    native = timm.create_model(name, device="meta").pretrained_cfg.get("input_size", (3, 224, 224))
    make = functools.partial(timm.create_model, name)
    if native[1] > 384:
        with contextlib.suppress(TypeError):  # Not every model takes a size.
            timm.create_model(name, img_size=224, device="meta")
            make = functools.partial(make, img_size=224)
    sides = (64, 96, 224) if native[1] > 384 else (64,)
    return name, with_first_fit(make, [*[(native[0], side, side) for side in sides], native])


def images(shape: tuple[int, ...]) -> zoo.Inputs:
    return zoo.floats(shape, shape)


def with_first_fit(make: Callable[[], nn.Module], shapes: list[tuple[int, ...]]) -> Build:
    """Small inputs keep the sweep short, but some models take only their own size."""
    model = make().eval()
    for shape in shapes[:-1]:
        with contextlib.suppress(RuntimeError, AssertionError, ValueError, IndexError):
            with torch.no_grad():
                model(torch.randn(2, *shape))
            return zoo.entry(lambda: model, images(shape))
    return zoo.entry(lambda: model, images(shapes[-1]))


@torch.no_grad()
def verdict(case: Case) -> judge.Verdict:
    try:
        traced = fxkit.trace(case.model, case.first.args)
    except fxkit.TraceError as error:
        return judge.Verdict("refused", str(error))
    for call in (case.first, case.second):
        try:
            expected, actual = outputs(case.model, call), outputs(traced, call)
        except fxkit.GuardError as error:
            return judge.Verdict("refused" if call is case.first else "guarded", str(error))
        if found := judge.difference(expected, actual):
            return judge.Verdict("wrong", found)
    return judge.Verdict("ok")


def outputs(model: nn.Module, call: Call) -> dict[str, object]:
    torch.manual_seed(0)
    return {"saved bytes": 0, **dict(judge.leaves(model(*call.args), "output"))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", default="", help="only the families whose name contains this")
    parser.add_argument("--json", type=Path, help="keep the verdicts here, and skip those in it")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    rows = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for family, choose in (*torchvision_families(), *timm_families()):
        if options.k in family and family not in rows:
            name, build = choose()
            row = rows[family] = {"model": name, **verdict(build())._asdict()}
            print(f"{row['kind']:8} {family:42} {name:36} {row['detail'][:200]!r}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1) + "\n")

    counts = collections.Counter(row["kind"] for row in rows.values())
    print(f"{len(rows)} families:", ", ".join(f"{counts[kind]} {kind}" for kind in KINDS))
    return int(not rows or counts["wrong"] + counts["refused"] > 0)


if __name__ == "__main__":
    sys.exit(main())
