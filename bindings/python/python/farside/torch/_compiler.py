"""Keeps `torch.compile` out of the backend, whose Python it would otherwise take for a part of the model."""

import inspect
from typing import TypeVar

import torch

Class = TypeVar("Class", bound=type)


def never_compiled(cls: Class) -> Class:
    """Exempts a class's methods, and all that they call.

    `torch.compiler.disable` does the same, but imports the compiler, which takes seconds, and slows each call.
    """
    frames = torch._C._dynamo.eval_frame
    for name, method in list(vars(cls).items()):
        if not inspect.isfunction(method):
            continue
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
            vars(method)["_torchdynamo_disable"] = True
        else:
            setattr(cls, name, torch.compiler.disable(method))
    return cls
