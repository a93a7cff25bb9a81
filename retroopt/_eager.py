"""Keep a function out of a user's ``torch.compile``."""

# torch.compiler.disable would import the compiler at once, which takes a second. This form, which
# torch's own optimizers use, waits for the first call.
from torch._compile import _disable_dynamo as never_compiled

__all__ = ["never_compiled"]
