"""`tileconv.freeze`: the rewrite of `compile`, with the weights as constants.

module, source       the frozen module, and its private copy of the model
lookup               which graph serves which call
capture              captures one kind of call
graph                a graph that runs without Dynamo
constants, folding   its passes, in the place of the compiler's fusions
"""
