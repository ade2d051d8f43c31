"""`tileconv.compile`: Dynamo captures a model, and its graphs are rewritten to our fused operators.

No code is generated. The rewritten graph runs as it is, under autograd.

    model, registration    the two doors: `compile`, and `backend="tileconv"`
    capture, uncaptured    a call runs as one graph, in pieces, or with only its convolutions ours
    backend, subgraphs     one graph, and those inside it
    rewrite                the passes in their order: simplify, spellings, fusions, layout
    nodes, effects         what the passes may ask about a node
    examples               whether Dynamo's fake tensors tell the truth
    strides                the changes of layout that a rewritten graph calls
    inventory              the operations of a graph, for `report`

Importing these files does not import Dynamo, which takes seconds.
"""
