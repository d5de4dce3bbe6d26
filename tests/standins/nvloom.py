"""What nvloom_cli 1.3 prints, after its source in cli/ and library/error.h."""

TO_RACK = "gpu_to_rack_device_to_device_unidir_write_sm"
BISECT = "bisect_device_to_device_write_sm"


def head(hosts):
    """`hosts` has each rank's."""
    width = len(str(len(hosts) - 1))
    processes = "".join(
        f"Process {rank:{width}} ({host}): device {hosts[:rank].count(host)}: "
        f"NVIDIA GB200 (00000008:01:00); rackGuid: 1824124102\n"
        for rank, host in enumerate(hosts)
    )
    return f"nvloom_cli 1.3.0\nAllocation strategy: reuse\nBuffer size: 512 MiB\nIteration count: 16\n{processes}\n"


def case(name, rates=None):
    """With no rates it is waived."""
    body = "testcase WAIVED\n" if rates is None else _matrix(name, rates)
    return f"Running {name}\n{body}ExecutionTime {name} 1.52 s\nDone {name}\n\n"


def wrong_data(host, device):
    return (
        f"[{host}:{device}]: ASSERT in expression 0 == copy.dst->check(copy.src->uniqueId, copy.copyType, "
        "WARMUP_ITERATIONS + copy.iterations) in std::vector<double> NvLoom::doBenchmark() : nvloom.cpp:169\n"
    )


def _matrix(name, rates):
    pairs, size = name.startswith("bisect"), len(rates)
    lines = ["\t0\t" if pairs else "\t1824124102\t"]
    for rank, rate in enumerate(rates):
        label = f"{rank}->{(rank + size // 2) % size}" if pairs else rank
        lines.append(f"{label}\t{f'{rate:.2f}' if rate else 'N/A'}\t")
    lines.append("")
    moved = [rate for rate in rates if rate]
    for word, of in {
        "Min": min,
        "Avg": lambda rates: sum(rates) / len(rates),
        "Max": max,
        "Total": sum,
    }.items():
        lines.append(f"{word} {name} {f'{of(moved):.2f}' if moved else 'N/A'} GB/s")
    return "\n".join([*lines, "", ""])
