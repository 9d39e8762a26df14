"""How many RMSNorm calls ``fxkit.recognize`` finds in the models of ``architectures.py``.

    python norms.py             # every model
    python norms.py -k Gemma    # those whose name contains "Gemma"

A call counts if it is one of a module with "RMSNorm" in the name of its class. Some of those have
no weight, or a gate between the norm and its weight, and so compute something else. Matches in
other classes, such as ``T5LayerNorm``, are counted apart.

``torch.fx.subgraph_rewriter`` gets the same graph. It is given the same body, and then the spelling
of transformers' Llama. Each model in which ``recognize`` finds anything is judged against eager.
"""

from __future__ import annotations

import argparse
import collections
import copy
import sys
import warnings
from collections.abc import Callable

import torch
from architectures import CASES
from case import Case, Unfit
from judge import judge
from torch import Tensor, fx, nn

import fxkit

COLUMNS = "calls", "found", "elsewhere", "rewriter", "rewriter as Llama"


def body(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def as_in_llama(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)).to(dtype)


rms_norm = fxkit.wrap(lambda x, weight, eps=1e-6: body(x, weight, eps), name="corpus::rms_norm")


def count_calls(case: Case) -> int:
    """A norm that is built around another does not count."""
    calls: list[nn.Module] = []
    for module in case.model.modules():
        is_norm = ["RMSNorm" in type(part).__name__ for part in module.modules()]
        if is_norm[0] and not any(is_norm[1:]):
            module.register_forward_hook(lambda module, *_: calls.append(module))
    case.model(*case.first.args, **case.first.kwargs)
    return len(calls)


def is_in_a_norm(node: fx.Node) -> bool:
    return any("RMSNorm" in str(kind) for _, kind in node.meta.get("nn_module_stack", {}).values())


def rewritten(traced: fx.GraphModule, pattern: Callable[..., Tensor]) -> int:
    return len(fx.subgraph_rewriter.replace_pattern(copy.copy(traced), pattern, pattern))


def measure(build: Callable[[], Case]) -> tuple[str, collections.Counter[str]]:
    """The judge's verdict, and the counts. A model that cannot be traced has none."""
    counts: collections.Counter[str] = collections.Counter()
    case = build()
    calls = count_calls(copy.deepcopy(case))
    try:
        traced = fxkit.trace(case.model, case.first.args, case.first.kwargs)
    except fxkit.TraceError:
        return "not traced", counts
    counts["calls"] = calls
    counts["rewriter"] = rewritten(traced, body)
    counts["rewriter as Llama"] = rewritten(traced, as_in_llama)
    for node in fxkit.recognize(traced, rms_norm).graph.nodes:
        if fxkit.box_of(node) is rms_norm:
            counts["found" if is_in_a_norm(node) else "elsewhere"] += 1
    if not counts["found"] + counts["elsewhere"]:
        return "unchanged", counts

    def capture(case: Case) -> nn.Module:
        return fxkit.recognize(
            fxkit.trace(case.model, case.first.args, case.first.kwargs), rms_norm
        )

    kind, detail = judge(build, capture)
    if kind == "guarded" and not detail.startswith("GuardError"):
        return "refused", counts
    return kind, counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", default="", help="only the models whose name contains this")
    parser.add_argument("--every", type=int, default=1, help="only every n-th model")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    verdicts: collections.Counter[str] = collections.Counter()
    totals: collections.Counter[str] = collections.Counter()
    for name in [name for name in CASES if options.k in name][:: options.every]:
        try:
            verdict, counts = measure(CASES[name])
        except Unfit:
            continue
        verdicts[verdict] += 1
        totals += counts
        print(f"{verdict:10} {name:48}", *(f"{counts[c]:3} {c}" for c in COLUMNS), flush=True)
    print(f"{verdicts.total()} models:", ", ".join(f"{n} {v}" for v, n in verdicts.most_common()))
    print(", ".join(f"{totals[column]} {column}" for column in COLUMNS))
    return int(verdicts["wrong"] > 0 or not verdicts)


if __name__ == "__main__":
    sys.exit(main())
