import pytest
import torch
import torch.distributed as dist

from foveate import ranks
from tests import processes
from tests.distributed import layouts, traces
from tests.runtime import across

pytestmark = pytest.mark.gpu


def run_all(share_gpu, *checks):
    with ranks.launched(240, share_gpu), traces.checked():
        assert ("nccl" in dist.get_backend_config()) != share_gpu
        for check in checks:
            torch.manual_seed(0)
            check(dist.group.WORLD)


def test_ranks_that_share_the_card_match_one_process():
    checks = layouts.every_layout, layouts.long_video, layouts.cap, layouts.predicted_bytes
    assert processes.as_ranks(4, run_all, True, *checks, across.frozen) == [0] * 4


def test_one_rank_runs_on_nccl():
    assert processes.as_ranks(1, run_all, False, layouts.every_layout, layouts.long_video) == [0]
