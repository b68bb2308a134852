"""Makes the example calls of a library, for `opconform ops --examples`."""

import sys
import traceback

import torch


def make_calls(package, arguments_by_name):
    """Call each function whose module the run has imported, on copies of its arguments.

    A function in place of the arguments takes that module, and calls its public wrapper.
    """
    for name, arguments in arguments_by_name.items():
        module_name, _, attribute = name.partition(":")
        module = sys.modules.get(f"{package}.{module_name}")
        if function := getattr(module, attribute, None):
            copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
            try:
                arguments(module) if callable(arguments) else function.apply(*copies)
            except Exception:  # the call is recorded, and the run reports its rejection
                traceback.print_exc()
