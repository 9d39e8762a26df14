"""Every kind of box at every stage, compared with eager in all that a caller can observe."""

import boxes
import kinds
import methods
import pytest
import stages
from common import skip_on_old_torch
from judge import judge

pytestmark = pytest.mark.filterwarnings("ignore")

#: PyTorch itself refuses to pickle these.
UNPICKLABLE = ("hooks", "parametrized")
#: Inductor compiles C++, so it gets the kinds whose memory it could mishandle.
FOR_INDUCTOR = (
    "argument_is_written_to_afterwards",
    "autograd_function_on_numpy",
    "eval_after_training",
    "prints_in_order",
    "results_that_share_memory",
    "returns_a_constant_that_must_not_be_overwritten",
    "saved_result_feeds_a_fused_kernel",
    "write_through_a_returned_view",
)
TABLE = [
    (name, stage)
    for name in kinds.CASES
    for stage in stages.STAGES
    if (stage != "inductor" or name in FOR_INDUCTOR)
    and (stage != "pickled" or name not in UNPICKLABLE)
]


@pytest.mark.parametrize(("name", "stage"), TABLE)
def test_a_wrapped_box_equals_eager(name, stage):
    def build():
        case = kinds.CASES[name]()
        if stage == "exported":
            case.between = None  # An exported module has one mode.
        return case

    if stage == "lowered_compiled" and name in ("frozen_settings", "dataclasses_in_and_out"):
        skip_on_old_torch("cannot compile a guard on an object's attributes")
    assert stages.verdict(build, stage) == ("ok", "")


@pytest.mark.parametrize("method", ["lowered", "wrapped_compiled", "wrapped_exported"])
@pytest.mark.parametrize("name", boxes.CASES)
def test_a_box_of_the_corpus_equals_eager(name, method):
    with methods.while_judged:
        assert judge(boxes.CASES[name], methods.METHODS[method]) == ("ok", "")
