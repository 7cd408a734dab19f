"""Any operation, by its PyTorch reference. Its modules load torch, so others import them late.

Start at `problem.py`, which has `define`. Each row imports only from the rows below it.

    loading                          A problem that a command line names
    kernelbench, own_data            The problem of a KernelBench file; that of `assert_matches`
    edges, checking/                 A problem's other cases; its samples, its kernel's call and its causes
    problem                          `define`, and the problem that it makes
    example/                         A definition from the arguments of one call
    probing/                         The outputs, free axes and pools, found by trying the reference
    bound/                           The right answers in fp64, and their estimated bounds
    draws/, tape/                    The inputs' values; the reference's recorded steps
    spec/                            The checked arguments of `define`, and the calling convention

`define` makes a `Definition`, from texts or with `example/`. Each choice of sizes and keys is a `Defined` problem,
whose `Signature` comes from `probing/`. In a check, `checking/samples.py` asks a `Solver` for each call's small
problem. That draws the inputs, records the reference on a `Tape`, and replays that for the answers and their bounds.
"""
