"""Puts our convolution in the place of torch's.

modules, graphs   `convert` and `revert`: in a model's layers, and in a torch.fx graph
process           `enable` and `disable`: behind torch's own operators
"""
