"""Shows a process group's call to dispatch modes and tensor subclasses, for torch before 2.16.

They expect an operator of `torch.ops.c10d`, which only torch's own kind of group calls. So the call is made on such a
group, which has no backend, and one more mode beneath the user's takes the place of the operator's kernel.
"""

# The dispatcher's values have no types.
# ruff: noqa: ANN401
# mypy: disable-error-code="attr-defined, no-untyped-call"

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from ._work import Finished


def through_dispatcher(
    method: Callable[..., dist.Work], group: dist.ProcessGroup, arguments: Sequence[Any], keywords: dict[str, Any]
) -> dist.Work:
    works: list[dist.Work] = []

    class Kernel(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if types:
                return NotImplemented
            if func.namespace != "c10d":
                return func(*args, **(kwargs or {}))
            # The tensors come first, in the method's order. A subclass may replace them, and may call more than once.
            count = [parameter.name for parameter in func._schema.arguments].index("process_group")
            works.append(method(group, *args[:count], *arguments[count:], **keywords))
            ended: torch.futures.Future[None] = torch.futures.Future()
            ended.set_result(None)
            unused = torch._C._distributed_c10d._create_work_from_future(ended).boxed()
            return (args[0], unused) if len(func._schema.returns) == 2 else unused

    plain = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in [Kernel(), *reversed(modes)]:
        _push_mode(mode)
    try:
        getattr(plain, method.__name__)(*arguments, **keywords)
    finally:
        for _ in range(len(modes) + 1):
            _pop_mode()
        for mode in reversed(modes):
            _push_mode(mode)
    for work in works[:-1]:
        work.wait()
    # A mode such as that of fake tensors carries out nothing.
    return works[-1] if works else Finished([])
