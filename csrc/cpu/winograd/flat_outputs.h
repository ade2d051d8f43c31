// Replaces the outputs of flat windows, once Winograd's method has written all of them.
//
// A window of zeros gets the bias. Of neighbouring windows that are equal, one is multiplied by the
// direct method and the others are copies, so they all have the same bits wherever they are. That
// costs far less than the direct method for all outputs. What is replaced depends on the data and
// the shape alone.
#pragma once

#include "cpu/runtime/threads.h"
#include "cpu/tile/epilogue.h"
#include "cpu/winograd/flat_search.h"

namespace tileconv::cpu {

// The epilogue, if there is one, is applied to what is replaced.
void make_flat_outputs_exact(const Job& job, const Views& views, const FlatRows& rows,
                             const Epilogue* epilogue, Team team);

// False for a layer so thin that the direct method is faster than mending many outputs.
bool mending_pays(const Job& job);

}  // namespace tileconv::cpu
