"""Training inside a process group that the caller has made."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT, outcome

# The group has a backend for CUDA tensors alone, as one of NCCL has.
PROGRAM = """
import sys
import torch
import torch.distributed as dist
from helpers import tiny
from tokenloom import train

out, corpus, rendezvous, rank = sys.argv[1:]
dist.init_process_group("cuda:gloo", store=dist.FileStore(rendezvous, 2), rank=int(rank), world_size=2)
assert train(tiny(out, corpus)).world_size == 2
assert dist.is_initialized()
"""


@pytest.mark.slow
def test_a_group_that_takes_no_cpu_tensors_gets_a_gloo_group_beside_it(tmp_path, corpus, finished_run):
    arguments = [sys.executable, "-c", PROGRAM, tmp_path / "run", corpus, tmp_path / "rendezvous"]
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    workers = [
        subprocess.Popen([*arguments, rank], env=os.environ | loopback | {"RANK": rank}, cwd=ROOT / "tests")
        for rank in "01"
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert outcome(tmp_path / "run") == outcome(finished_run)
