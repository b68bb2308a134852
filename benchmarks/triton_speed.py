"""Compares checked launches per second with unchecked ones in Triton's stock interpreter."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time

import torch
import triton
import triton.language as tl

from opconform.adapters.torch.triton.session import check_launches

ROUND_COUNT = 2


@triton.jit
def add_kernel(x_ptr, y_ptr, out_ptr, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    total = tl.load(x_ptr + offsets, mask=mask) + tl.load(y_ptr + offsets, mask=mask)
    tl.store(out_ptr + offsets, total, mask=mask)


@triton.jit
def softmax_kernel(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * width + columns
    x = tl.load(x_ptr + offsets, mask=columns < width, other=-float("inf"))
    exponentials = tl.exp(x - tl.max(x, axis=0))
    tl.store(out_ptr + offsets, exponentials / tl.sum(exponentials, axis=0), mask=columns < width)


@triton.jit
def matmul_kernel(x_ptr, y_ptr, out_ptr, size, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, size, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        x_mask = (rows < size) & (inner[None, :] < size)
        y_mask = (inner[:, None] < size) & (columns < size)
        x = tl.load(x_ptr + rows * size + inner[None, :], mask=x_mask, other=0.0)
        y = tl.load(y_ptr + inner[:, None] * size + columns, mask=y_mask, other=0.0)
        total += tl.dot(x, y)
    tl.store(out_ptr + rows * size + columns, total, mask=(rows < size) & (columns < size))


def run_add(x, block):
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), block),)](x, x, out, x.numel(), block)
    return out


def run_softmax(x, block):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, x.shape[1], block)
    return out


def run_matmul(x, block):
    out = torch.empty_like(x)
    matmul_kernel[(triton.cdiv(len(x), block),) * 2](x, x, out, len(x), block)
    return out


WORKLOADS = [
    (run_add, (100,), 128),
    (run_add, (100_000,), 1024),
    (run_softmax, (3, 37), 64),
    (run_softmax, (64, 4000), 4096),
    (run_matmul, (20, 20), 16),
    (run_matmul, (250, 250), 64),
]


def measure_rate(run, x, block, seconds, create_context):
    """Return the calls per second of processor time, after one call that rewrites the kernel."""
    start, call_count = None, 0
    while start is None or time.process_time() - start < seconds:
        with create_context():
            run(x, block)
        call_count += start is not None
        start = start or time.process_time()
    return call_count / (time.process_time() - start)


def measure_in_subprocess(mode, seconds):
    """Return the rate of each workload. The mode `stock` must be chosen before Triton's import."""
    environment = os.environ | {"TRITON_INTERPRET": "1" if mode == "stock" else "0"}
    command = [sys.executable, __file__, "--mode", mode, "--seconds", str(seconds)]
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="the time for each workload")
    parser.add_argument("--mode", choices=["stock", "checked"], help="print one mode's rates")
    options = parser.parse_args()
    if options.mode:
        create_context = check_launches if options.mode == "checked" else contextlib.nullcontext
        rates = [
            measure_rate(run, torch.randn(shape), block, options.seconds, create_context)
            for run, shape, block in WORKLOADS
        ]
        print(json.dumps(rates))
        return
    rounds = {"stock": [], "checked": []}
    for _ in range(ROUND_COUNT):
        for mode, rates in rounds.items():
            rates.append(measure_in_subprocess(mode, options.seconds))
    print("| kernel | input | stock, calls/s | checked, calls/s | ratio |\n|---|---|---|---|---|")
    for index, (run, shape, _) in enumerate(WORKLOADS):
        stock, checked = (max(rates[index] for rates in rounds[mode]) for mode in rounds)
        name = run.__name__.removeprefix("run_")
        print(f"| {name} | {list(shape)} | {stock:,.1f} | {checked:,.1f} | {checked / stock:.1f} |")


if __name__ == "__main__":
    main()
