import torch

# ModelOpt decorates functions with this as it is imported, and PyTorch 2.16 no longer has it.
torch.jit.script = lambda function: function
