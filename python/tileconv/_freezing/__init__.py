"""`tileconv.freeze`: the rewrite of `compile`, with the weights as constants.

module               the frozen module, and which graph serves which call
capture              captures one kind of call
graph                a graph that runs without Dynamo
constants, folding   its passes, in the place of the compiler's fusions
"""
