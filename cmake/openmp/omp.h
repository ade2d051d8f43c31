// The part of OpenMP's API that tileconv calls. clang has no omp.h without its own runtime.
#pragma once

extern "C" {
int omp_get_num_threads();
int omp_get_thread_num();
double omp_get_wtime();
}
