"""A model's steps, as the runtime will run them."""

from torch import nn

from lowvit.export.c.fusing import fuse
from lowvit.export.c.operators.photo import Photo
from lowvit.export.c.operators.step import Program
from lowvit.export.c.tracing.tracer import trace_steps
from lowvit.models.card import Preprocessing


def program_of(model: nn.Module, preprocessing: Preprocessing) -> Program:
    fused = fuse(trace_steps(model, preprocessing.shape))
    return Program([Photo.of(preprocessing), *fused.steps], fused.outputs)
