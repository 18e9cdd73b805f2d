"""Registered memory and batches of copies, on torch_npu in forked workers."""

import ctypes
import mmap

import pytest
import torch

ON_HOST, ON_DEVICE, HOST_TO_DEVICE, DEVICE_TO_HOST = 0, 1, 1, 2


def numbers(values):
    return (ctypes.c_uint64 * len(values))(*values)


def current_stream():
    return ctypes.c_void_p(torch.npu.current_stream().npu_stream)


def test_a_copy_of_registered_memory_is_made_in_its_turn_and_not_at_once(npu_fresh):
    def body(npu):
        page = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), dtype=torch.float32)
        cann, host, device = ctypes.CDLL("libascendcl.so"), page[:8].view(2, 4).fill_(1), torch.zeros(4).npu()
        size, on_device = ctypes.c_size_t(16), ctypes.c_void_p(device.data_ptr())
        source, target = (ctypes.c_void_p(each.data_ptr()) for each in host)
        statuses = [cann.aclrtHostRegisterV2(source, ctypes.c_uint64(32), 2) for _ in range(2)]
        statuses += [cann.aclrtMemcpyAsync(on_device, size, source, size, HOST_TO_DEVICE, current_stream())]
        device.mul_(3)
        statuses += [cann.aclrtMemcpyAsync(target, size, on_device, size, DEVICE_TO_HOST, current_stream())]
        early = host[1].tolist()
        host[0] = 2
        torch.npu.synchronize()
        return [*statuses, cann.aclrtHostUnregister(source), cann.aclrtHostUnregister(source)], early, host[1].tolist()

    assert npu_fresh(body)[0].value == ([0, 507910, 0, 0, 0, 507911], [1] * 4, [6] * 4)


def test_the_hosts_accesses_to_registered_memory_are_checked_and_its_neighbours_stay_usable(found_in):
    def body(npu, touch, waits):
        cann, pages, size = ctypes.CDLL("libascendcl.so"), mmap.mmap(-1, 3 * mmap.PAGESIZE), ctypes.c_size_t(16)
        rows, device = torch.frombuffer(pages, dtype=torch.float32).view(-1, 4).fill_(1), torch.zeros(4).npu()
        source, target, on_card = (ctypes.c_void_p(each.data_ptr()) for each in (rows[0], rows[1], device))
        assert cann.aclrtHostRegisterV2(source, ctypes.c_uint64(len(pages)), 2) == 0
        assert cann.aclrtMemcpyAsync(on_card, size, source, size, HOST_TO_DEVICE, current_stream()) == 0  # upload
        device.mul_(3)
        assert cann.aclrtMemcpyAsync(target, size, on_card, size, DEVICE_TO_HOST, current_stream()) == 0  # download
        with open("/dev/zero", "rb", buffering=0) as zeros:
            assert zeros.readinto(rows[2:].numpy()) == rows[2:].nbytes
        assert rows[2:].add_(2).eq(2).all()
        if waits:
            npu.synchronize()
        touch(rows)
        npu.synchronize()
        assert rows[1].tolist() == [3] * 4
        assert cann.aclrtHostUnregister(source) == 0

    def read(rows):
        rows[1].tolist()  # read

    def write(rows):
        rows[0] = 1  # write

    found = [found_in(body, touch, waits) for waits in (False, True) for touch in (read, write)]
    assert found == [["race download read"], ["race upload write"], [], []]


def test_a_kernel_can_use_host_memory_that_is_swapped(npu_fresh):
    def body(npu):
        import torch_npu

        swapped = torch_npu.empty_with_swapped_memory([4], dtype=torch.float32, device="npu:0").fill_(2)
        return (swapped * 3).tolist()

    assert npu_fresh(body, races="fail")[0].value == [6] * 4


def copy_batch(targets, sources, locations, stream=None):
    sizes, failed_at = numbers([each.nbytes for each in sources]), ctypes.c_int64()
    attributes = (ctypes.c_int32 * (8 * len(locations)))(
        *(n for to, of in locations for n in (0, to, 0, of, 0, 0, 0, 0))
    )
    addresses = [numbers([each.data_ptr() for each in its]) for its in (targets, sources)]
    arguments = (addresses[0], sizes, addresses[1], sizes, ctypes.c_size_t(len(sources)), attributes)
    arguments += (numbers(range(len(locations))), ctypes.c_size_t(len(locations)), ctypes.byref(failed_at))
    cann = ctypes.CDLL("libascendcl.so")
    status = cann.aclrtMemcpyBatchAsync(*arguments, stream) if stream else cann.aclrtMemcpyBatch(*arguments)
    return status, failed_at.value


@pytest.mark.parametrize("queued", [False, True])
def test_a_batch_copies_each_way_and_names_the_copy_that_it_refuses(npu_fresh, queued):
    def body(npu):
        host, device = torch.tensor([[1.0], [2], [3]]).pin_memory(), torch.tensor([[4.0], [5], [6]]).npu()
        up, down, stream = (ON_DEVICE, ON_HOST), (ON_HOST, ON_DEVICE), current_stream() if queued else None
        done = copy_batch([device[0], host[1], host[2]], [host[0], device[1], device[2]], [up, down], stream)
        torch.npu.synchronize()
        refused = copy_batch([device[0], device[1]], [host[0], device[2]], [up], stream)
        torch.npu.synchronize()
        return done, refused, host.flatten().tolist(), device.flatten().tolist()

    assert npu_fresh(body, races="fail")[0].value == ((0, -1), (107000, 1), [1, 5, 6], [1, 5, 6])
