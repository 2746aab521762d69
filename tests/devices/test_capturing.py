"""A step replayed as a CUDA graph is: its operators run again, and none of its Python does."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from helpers import same, weights
from torch.utils._pytree import tree_leaves, tree_map_only

from lowvit.stepping.stepper import Stepper
from lowvit.torch_private import TorchDispatchMode


class Recording(TorchDispatchMode):
    """Stands in for a graph. It works while it records, which takes the place of its first replay."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a graph cannot hand a value to Python"
        self.calls.append((func, args, kwargs or {}, result := func(*args, **kwargs or {})))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        fresh = {}

        def latest(tensor):
            return fresh.get(id(tensor), tensor)

        for func, args, kwargs, result in self.calls if self.replays > 1 else ():
            args, kwargs = tree_map_only(torch.Tensor, latest, (args, kwargs))
            fresh |= dict(zip(map(id, tree_leaves(result)), tree_leaves(func(*args, **kwargs)), strict=True))
        if fresh:
            self.calls[-1][-1].copy_(latest(self.calls[-1][-1]))


@pytest.fixture
def graphs(monkeypatch):
    made, stream, real = [], SimpleNamespace(wait_stream=lambda other: None), Stepper.__call__

    @contextmanager
    def graph(recording, **options):
        with recording:
            yield

    def step(stepper, number, batch):
        if not number:
            stepper.capture()
        return real(stepper, number, batch)

    stand_ins = {
        **dict.fromkeys(("Stream", "current_stream"), lambda: stream),
        **dict.fromkeys(("stream", "get_sync_debug_mode", "set_sync_debug_mode"), nullcontext),
        "CUDAGraph": lambda: made.append(Recording()) or made[-1],
        "graph": graph,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(Stepper, "__call__", step)
    return made


@pytest.mark.parametrize(
    ("options", "phases"),
    [
        ("--bits 3 --model-ema --mixup 0.5 --clip-grad 1", 1),
        ("--wbits 3 --abits 3 --calib ranges --reg --reg-weight 10 --freeze-above 0.005 --freeze-from 0.6", 3),
        ("--wbits 3 --abits 3 --calib ranges --learn-widths head --grad-accum-steps 2 --labels {labels}", 2),
    ],
)
def test_replayed_steps_end_as_plain_ones_do(train, labels, graphs, monkeypatch, options, phases):
    options = f"--epochs 3 {options.format(labels=labels)}"
    replayed = train(options)
    assert len(graphs) == phases and all(graph.replays > 1 for graph in graphs)
    monkeypatch.setattr("lowvit.stepping.capturing._WARM_UP", 1000)
    assert same(*(weights(run / "last.safetensors") for run in (replayed, train(options, out="plain"))))


@pytest.mark.parametrize(
    ("options", "cause"), [("--drop 0.5", "draws random numbers on the CPU"), ("--opt lion --lr 1e-4", "this --opt")]
)
def test_a_step_that_a_graph_would_get_wrong_is_not_replayed(train, graphs, caplog, options, cause):
    train(options)
    assert not graphs and cause in caplog.text
