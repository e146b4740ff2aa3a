/* The functions of NCCL that we call, looked up at run time. HAS_NCCL says whether this build has its header. */
#pragma once

#include "kernels/cuda/dynamic_library.h"

#if __has_include(<nccl.h>)
#define HAS_NCCL
#include <nccl.h>

#define NCCL_LIBRARY "libnccl.so.2"

// clang-format off
#define NCCL_FUNCTIONS(X) \
    X(GetUniqueId) X(CommInitRankConfig) X(CommGetAsyncError) X(CommFinalize) X(CommDestroy) X(CommAbort) \
    X(GetErrorString) X(GetLastError) X(GroupStart) X(GroupEnd) X(AllReduce) X(Broadcast) \
    X(ReduceScatter) X(AllGather) X(Send) X(Recv)
// clang-format on

struct Nccl {
#define X(name) decltype(&nccl##name) name; // NOLINT(bugprone-macro-parentheses): a declaration
    NCCL_FUNCTIONS(X)
#undef X

    /* Returns false if the library is null or lacks a function; dlerror says which. */
    bool load(void *library) {
#define X(name)                                                                                                        \
    if (!find_function(library, "nccl" #name, name)) return false;
        NCCL_FUNCTIONS(X)
#undef X
        return true;
    }
};

#endif
