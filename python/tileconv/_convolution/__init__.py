"""Our convolution, as Python calls it.

functions              conv1d to conv_transpose3d
call, arguments        the one road from those and the modules to the operator
algorithm              what "auto" means on each thread
stock                  the same calls in torch's operators
transforms             the operator under torch.func and forward-mode AD
flops, recomputation   what torch's FLOP counter and partitioner need to know of it
"""
