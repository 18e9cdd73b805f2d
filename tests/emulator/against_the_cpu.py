"""Each operator of the emulator against the CPU. Run under `npu-cts emulate`; prints what disagrees."""

import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401 - the expressions use it

ON_ONE = (
    "abs neg ceil trunc round sign floor exp expm1 log log2 log1p sqrt rsqrt reciprocal sin cos tanh erf sigmoid relu"
)
ON_TWO = "add sub mul div floor_divide remainder pow"
ON_BITS = "bitwise_and bitwise_or bitwise_xor"
COMPARISONS = "eq ne lt le gt ge"

# x is of either sign, y positive, n holds small integers, and i is one index for each row.
EXPRESSIONS = [
    *(f"(y * 3).{name}{place}()" for name in ON_ONE.split() for place in ("", "_")),
    *(f"y.{name}{place}({other})" for name in ON_TWO.split() for place in ("", "_") for other in ("x", "0.7")),
    *(f"n.{name}{place}({other})" for name in ON_BITS.split() for place in ("", "_") for other in ("n.flip(0)", "6")),
    *(f"n.{name}({other})" for name in COMPARISONS.split() for other in ("n.flip(0)", "2")),
    *(
        f"x.div{place}({other}, rounding_mode='{mode}')"
        for place in ("", "_")
        for other, mode in (("y / 9", "floor"), (0.2, "trunc"))
    ),
    *(
        f"x.{call}".replace("(", f"{place}(", 1)
        for place in ("", "_")
        for call in (
            "addcmul(x, y, value=2)",
            "addcdiv(x, y, value=2)",
            "lerp(y, 0.25)",
            "lerp(y, y / 4)",
            "clamp(-0.5, 0.5)",
            "clamp_max(0.1)",
            "clamp_min(0.1)",
            "tril(1)",
            "triu(-1)",
            "scatter(1, n, x * 0 + 1)",
            "scatter(1, n, 9.0)",
            "index_copy(0, i, y)",
            "masked_fill(n > 1, 5)",
            "masked_fill(n > 1, y[0, 0])",
        )
    ),
    *"""
    x.add(y, alpha=2); x.sub(3, alpha=2); 2 - x; torch.rsub(x, y, alpha=2); 2**x; ~n; (x * 10).long() + 2**40
    x.maximum(y - 1); x.minimum(y - 1); torch.where(n > 1, x, y); torch.where(n > 1, x, 0.5); x.half()[1:, ::2].float()
    x.log().nan_to_num(1.0); x.log().nan_to_num_(1.0); F.silu(x); F.leaky_relu(x, 0.2); F.leaky_relu_(x, 0.2)
    F.gelu(x, approximate='tanh'); x.bfloat16() * 2; x.bool()
    (x / n).isfinite(); (x / n).isposinf(); (x / n).isneginf(); (x / n).isinf(); x.log().isnan(); x.isclose(x + n / 1e3)
    (n > 1).logical_not(); (n > 1).logical_not_(); (n > 1).logical_and(x > 0); (n > 1).logical_and_(x > 0)
    (n > 1).logical_or(x > 0); (n > 1).logical_or_(x > 0); (n > 1).logical_xor(x > 0); x.equal(y); x.equal(x + 0)
    x.zero_(); torch.ones_like(x); x.fill_(2.5); x.fill_(y[1, 1]); x[:, 1].copy_(y[:, 2]); torch.full_like(n, 7)
    torch.arange(2, 11, 3, device=x.device); torch.arange(0, 1, 0.25, device=x.device); torch.eye(3, 4, device=x.device)
    torch.linspace(0, 1, 5, device=x.device); (torch._foreach_copy_([x, n], [y, n + 1]), x, n)[1:]
    torch._foreach_add([x, y], [y, x], alpha=2); torch._foreach_add([x, y], 2); torch._foreach_mul([x, y], 2.5)
    torch._foreach_div([x, y], 3); torch._foreach_lerp([x], [y], 0.25); torch._foreach_addcmul([x], [x], [y], 2)
    torch._foreach_addcdiv([x], [x], [y], 2); torch._foreach_sqrt([y]); torch._foreach_norm([x, y])
    x.max(); x.min(); x.max(1); x.min(0, keepdim=True); x.amax(1); x.amin((0, 1)); x.argmax(); x.argmin(1)
    x.sum(); x.sum(1, keepdim=True); (n > 1).sum(); x.mean(); x.mean(-1); y.prod(); y.prod(1); x.cumsum(1); n.cumsum(0)
    x.std(); x.var(1, correction=0); x.norm(); torch.norm(x, 1, 1); torch.ops.aten.norm(x, 3); x.logsumexp(1)
    (n > 0).all(); (n > 0).all(1); (n > 2).any(); (n > 2).any(0, keepdim=True); x.sort(1, descending=True); x.topk(2)
    x.mm(y.T); x[None] @ y.T; x @ y[0]; x.mv(y[0]); x[0].dot(y[0]); x[None].bmm(y.T[None]); F.linear(x, y, y[:, 0])
    torch.addmm(y[:, 0], x, y.T, beta=2, alpha=3); torch.baddbmm(y[:, :1], x[None], y.T[None], alpha=2)
    F.conv2d(x[None, None], y[:2].view(2, 1, 2, 3), y[0, :2], padding=1); F.conv1d(x[None], y[:, :4, None], stride=2)
    F.embedding(n, x); x.gather(1, n); x.index_select(0, i); x.index_add(0, i, y, alpha=2); x.scatter_add(1, n, y)
    x[i]; x[:, i]; x[i, i]; x[n > 1]; x[n > 9]; x.masked_select(n > 1); n.nonzero(); x.index_put((i,), y)
    x.index_put_((i, i), y[:, 0], accumulate=True); x.flip(1); x.repeat(2, 1); x.roll(1, 0); x.repeat_interleave(2, 0)
    torch.cat([x, y], 1); torch.stack([x, y], 1); F.pad(x, (1, 2), value=3); x.T.contiguous(); x.split(2, 1)
    x.softmax(1); x.log_softmax(0); F.layer_norm(x, (6,), y[0], y[1]); F.group_norm(x[..., None], 2, y[0], y[1])
    F.batch_norm(x, y[0], y[1], y[2], y[3]); (F.batch_norm(x, y[0], y[1], y[2], y[3], training=True), y)
    F.rms_norm(x, (6,), y[0]); F.mse_loss(x, y); F.cross_entropy(x, i); F.cross_entropy(x, i, reduction='none')
    attention(x, y, is_causal=True); attention(x, y, attn_mask=n[:, :4] > 0); attention(x, y, scale=2.0)
    gradients(lambda x, y: attention(x, y, is_causal=True).square(), x, y); gradients(F.mse_loss, x, y)
    gradients(lambda x, y: x.tanh() * y.sigmoid() + F.silu(x).relu() + F.gelu(y, approximate='tanh'), x, y)
    gradients(lambda x, y: F.cross_entropy(F.layer_norm(x, (6,), y[0], y[1]), i), x, y)
    gradients(lambda x, y: F.embedding(n, x).softmax(-1).square().mean() * y, x, y)
    """.replace("\n", ";").split(";"),
]
# torch_npu's own operators, and the same on the CPU.
PAIRS = {
    "torch_npu.npu_dtype_cast(x, torch.half)": "x.half()",
    "torch_npu.npu_gelu(x, approximate='none')": "F.gelu(x)",
    "torch_npu.npu_rms_norm(x, y[0], 1e-3)[0]": "F.rms_norm(x, (6,), y[0], 1e-3)",
}
# Each with its mean and deviation.
RANDOM = {
    "torch.randn(5000, device='npu')": (0, 1),
    "torch.rand(5000, device='npu')": (0.5, 12**-0.5),
    "torch.randint(1, 3, (5000,), device='npu')": (1.5, 0.5),
    "torch.randperm(5000, device='npu') / 5000": (0.5, 12**-0.5),
    "torch.empty(5000, device='npu').bernoulli_(0.2)": (0.2, 0.4),
    "torch.full((5000,), 0.2, device='npu').bernoulli()": (0.2, 0.4),
    "torch.tensor([0.8, 0.2]).npu().multinomial(5000, True)": (0.2, 0.4),
    "F.dropout(torch.ones(5000, device='npu'), 0.2)": (1, 0.5),
    "gradients(lambda x: F.dropout(x, 0.2), torch.ones(5000, device='npu'))[0]": (1, 0.5),
    "replayed(lambda: torch.randn(5000, device='npu'))": (0, 1),
    "replayed(lambda: torch.rand(5000, device='npu'))": (0.5, 12**-0.5),
    "replayed(lambda: F.dropout(torch.ones(5000, device='npu'), 0.2))": (1, 0.5),
}


def attention(x, y, **options):
    query, key = (each[None, None, :, :4] for each in (x, y))
    return F.scaled_dot_product_attention(torch.cat([query, -query], 1), key, key * 2, enable_gqa=True, **options)


def gradients(function, *inputs):
    return torch.autograd.grad(function(*(each.requires_grad_() for each in inputs)).sum(), inputs)


def replayed(function):
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        result = function()
    graph.replay()
    return result


def evaluate(expression, device):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "x": torch.randn(4, 6, generator=generator),
        "y": torch.rand(4, 6, generator=generator) + 1,
        "n": torch.randint(4, (4, 6), generator=generator),
        "i": torch.tensor([2, 0, 3, 1]),
    }
    return eval(expression, globals() | {name: each.to(device) for name, each in tensors.items()})


def compare(on_device, on_cpu):
    # On the device, as assert_close is one of the things that must work there.
    actual, expected = evaluate(on_device, "npu"), evaluate(on_cpu, "cpu")
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)


def sample(expression, moments):
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(evaluate(expression, "npu").cpu().float())
    assert draws[0].equal(draws[1]), "one seed gives two results"
    assert not draws[0].equal(draws[2]), "two seeds give one result"
    torch.testing.assert_close(
        (draws[0].mean().item(), draws[0].std().item()), tuple(map(float, moments)), atol=0.05, rtol=0
    )


if __name__ == "__main__":
    pairs = {each.strip(): each.strip() for each in EXPRESSIONS if each.strip()} | PAIRS
    for check, cases in ((compare, pairs), (sample, RANDOM)):
        for expression, expected in cases.items():
            try:
                check(expression, expected)
            except Exception as error:
                print(f"WRONG {expression}: {error}", flush=True)
    print("compared", len(pairs))
