"""The operations of ATB, through torch_npu's own calls, each against its formula on the CPU."""

import torch
import torch.nn.functional as F

CASES = {}
HEADS, KV_HEADS, SIZE, BLOCK, SCALE = 4, 2, 32, 16, 0.2


def case(function):
    def run():
        import torch_npu

        function(torch_npu)

    CASES[function.__name__] = run


def halves(*shape):
    return torch.randn(shape).half()


def same(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=4e-3, rtol=4e-3)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def attended(query, key, value):
    by_head = (each.double().transpose(0, 1) for each in (query, key, value))
    return F.scaled_dot_product_attention(*by_head, scale=SCALE, enable_gqa=True).transpose(0, 1)


@case
def paged_attention_reads_what_was_cached(torch_npu):
    query, (keys, values) = halves(2, HEADS, SIZE), halves(2, 23, KV_HEADS, SIZE)
    caches, out = [halves(4, BLOCK, KV_HEADS, SIZE).npu() for _ in range(2)], halves(2, HEADS, SIZE).npu()
    slots = ints([*range(3 * BLOCK, 4 * BLOCK), *range(4), *range(BLOCK, BLOCK + 3)])
    torch_npu._npu_reshape_and_cache(keys.npu(), values.npu(), *caches, slots.npu())
    table = ints([[3, 0], [1, 2]]).npu()
    torch_npu._npu_paged_attention(query.npu(), *caches, KV_HEADS, HEADS, SCALE, table, ints([20, 3]), out)
    same(out[:1], attended(query[:1], keys[:20], values[:20]))
    same(out[1:], attended(query[1:], keys[20:], values[20:]))


@case
def self_attention_stays_within_sequences(torch_npu):
    query, (key, value), out = halves(9, HEADS, SIZE), halves(2, 9, KV_HEADS, SIZE), halves(9, HEADS, SIZE).npu()
    torch_npu._npu_flash_attention_unpad(query.npu(), key.npu(), value.npu(), ints([4, 5]), SCALE, HEADS, KV_HEADS, out)
    same(out, torch.cat([attended(query[rows], key[rows], value[rows]) for rows in (slice(4), slice(4, 9))]))


def rotary_embedding(torch_npu, by_halves):
    angles, positions = torch.rand(8, SIZE // 2) * 6, torch.tensor([5, 0, 2])
    cache, inputs = torch.cat([angles.cos(), angles.sin()], 1).half(), [halves(3, n * SIZE) for n in (HEADS, KV_HEADS)]
    results = [each.npu() for each in inputs]
    torch_npu._npu_rotary_embedding(positions.npu(), *results, SIZE, cache.npu(), by_halves)

    def as_complex(x):
        heads = x.cpu().double().view(3, -1, SIZE)
        return torch.complex(*(heads.chunk(2, -1) if by_halves else (heads[..., ::2], heads[..., 1::2])))

    turns = torch.complex(*cache.double()[positions, None].chunk(2, -1))
    for result, original in zip(results, inputs, strict=True):
        same(torch.view_as_real(as_complex(result)), torch.view_as_real(as_complex(original) * turns))


@case
def rotary_embedding_by_halves(torch_npu):
    rotary_embedding(torch_npu, by_halves=True)


@case
def rotary_embedding_by_pairs(torch_npu):
    rotary_embedding(torch_npu, by_halves=False)


@case
def a_product_is_added_in_float32(torch_npu):
    x, gradient, total = halves(5, 3), halves(5, 4), torch.randn(3, 4)
    torch_npu._npu_matmul_add_fp32(x.npu(), gradient.npu(), result := total.npu())
    same(result, total + x.double().T @ gradient.double())


@case
def only_the_best_groups_keep_their_scores(torch_npu):
    scores = torch.tensor([[9, 0, 5, 5, 6, 6, 1, 1]]).half()
    for summed, kept in [(1, [9, 0, 0, 0, 6, 6, 0, 0]), (2, [0, 0, 5, 5, 6, 6, 0, 0])]:
        torch_npu._npu_group_topk(result := scores.npu(), k=2, group_num=4, n=summed)
        assert result.tolist() == [kept]
