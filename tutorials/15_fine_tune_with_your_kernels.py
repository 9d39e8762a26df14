"""Fine-tune a pretrained language model with LoRA, with a norm, a gate and a loss of your own.

``fxkit.patch`` finds the three by what they compute, so no class of the model is named. The kernels
are plain PyTorch on a CPU, and Triton on a GPU. It needs transformers, peft and accelerate, and
downloads SmolLM2 (270 MB).
"""

import copy
import itertools
import tempfile
import time

import peft
import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate

import fxkit

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = 32  # The loss computes the logits of so many tokens at a time.


# 1. Say what each kernel computes, in whatever way is clearest.
@fxkit.wrap(name="mine::rms_norm")
def rms_norm(x, weight, eps: float):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@fxkit.wrap(name="mine::swiglu")
def swiglu(gate, up):
    return F.silu(gate) * up


@fxkit.wrap(name="mine::head_loss")
def head_loss(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).float().flatten(0, 1), labels)


# 2. Give the kernels. Without a backward of its own, a box runs its body again for the gradients.
rms_norm.register_kernel("cpu")(lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps))
swiglu.register_kernel("cpu")(lambda gate, up: F.silu(gate).mul_(up))


@swiglu.register_backward
def _(grad, gate, up):
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


def chunks(hidden, weight, labels):
    """A few tokens at a time, with their logits and their labels."""
    for part, wanted in zip(hidden.flatten(0, 1).split(ROWS), labels.split(ROWS), strict=True):
        yield part, (part @ weight.T).float(), wanted


@head_loss.register_kernel(DEVICE)
def _(hidden, weight, labels):
    parts = chunks(hidden, weight, labels)
    total = sum(F.cross_entropy(logits, wanted, reduction="sum") for _, logits, wanted in parts)
    return total / (labels != -100).sum()


@head_loss.register_backward
def _(grad, hidden, weight, labels):
    share, of_hidden, of_weight = grad / (labels != -100).sum(), [], None
    for part, logits, wanted in chunks(hidden, weight, labels):
        error = logits.softmax(-1)
        error[torch.arange(len(wanted)), wanted.clamp(min=0)] -= 1
        error = (error * (wanted != -100)[:, None] * share).to(weight.dtype)
        of_hidden.append(error @ weight)
        if weight.requires_grad:  # Under LoRA it is frozen, and this is as large as it is.
            of_weight = error.T @ part if of_weight is None else of_weight.addmm_(error.T, part)
    return torch.cat(of_hidden).view_as(hidden), of_weight, None


if DEVICE == "cuda":
    import triton
    import triton.language as tl

    @triton.jit
    def norm_row(x_ptr, weight_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
        columns = tl.arange(0, BLOCK)
        at, inside = tl.program_id(0) * width + columns, columns < width
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        weight = tl.load(weight_ptr + columns, inside, 0.0)
        tl.store(y_ptr + at, x * tl.rsqrt(tl.sum(x * x) / width + eps) * weight, inside)

    @triton.jit
    def gate_block(gate_ptr, up_ptr, y_ptr, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        gate = tl.load(gate_ptr + at, at < count).to(tl.float32)
        tl.store(y_ptr + at, gate * tl.sigmoid(gate) * tl.load(up_ptr + at, at < count), at < count)

    @rms_norm.register_kernel("cuda")
    def _(x, weight, eps):
        y, width = torch.empty_like(x := x.contiguous()), x.shape[-1]
        norm_row[(x.numel() // width,)](x, weight, y, width, eps, triton.next_power_of_2(width))
        return y

    @swiglu.register_kernel("cuda")
    def _(gate, up):
        y = torch.empty_like(gate := gate.contiguous())
        gate_block[(triton.cdiv(y.numel(), 1024),)](gate, up.contiguous(), y, y.numel(), 1024)
        return y


# 3. Patch the model on one example. Nobody needs the logits of a training step.
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
plain = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
plain = peft.get_peft_model(plain, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
plain.config.use_cache = False
model = copy.deepcopy(plain)

text = " ".join(f"The square of {number} is {number**2}." for number in range(60))
rows = tokenizer(text, return_tensors="pt").input_ids[0, :512].view(4, 128)
example = {"input_ids": rows[:2, :8].to(DEVICE), "labels": rows[:2, :8].to(DEVICE)}
patch = fxkit.patch(model, [rms_norm, swiglu, head_loss], (), example, drop="logits")
print(patch)
layers = model.config.num_hidden_layers
assert list(patch.counts.values()) == [2 * layers + 1, layers, 1]


# 4. Train both models as usual.
def train(model):
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        trainer.model_accepts_loss_kwargs = False  # The loss is then a plain mean.
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer.train().training_loss


def measure(model):
    """The seconds and the peak megabytes of one more step."""
    batch, start = rows[:2].to(DEVICE), time.perf_counter()
    with torch.profiler.profile(profile_memory=True) as profile:
        model(input_ids=batch, labels=batch).loss.backward()
    seconds, events = time.perf_counter() - start, profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return seconds, max(itertools.accumulate(size for _, size in changes)) / 1e6


results = [(name, train(m), *measure(m)) for name, m in (("plain", plain), ("patched", model))]
print(tabulate(results, headers=["model", "loss", "seconds", "peak MB"], floatfmt=".3f"))
(_, plain_loss, _, plain_peak), (_, loss, _, peak) = results
assert abs(loss - plain_loss) < 1e-3 and peak < plain_peak
