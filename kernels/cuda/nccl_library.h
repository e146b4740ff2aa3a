/* The functions of NCCL that we call, looked up at run time. */
#pragma once

#include <dlfcn.h>
#include <nccl.h>

#define NCCL_LIBRARY "libnccl.so.2"

// clang-format off
#define NCCL_FUNCTIONS(X) \
    X(GetUniqueId) X(CommInitRankConfig) X(CommGetAsyncError) X(CommFinalize) X(CommDestroy) X(CommAbort) \
    X(GetErrorString) X(GetLastError) X(GroupStart) X(GroupEnd) X(AllReduce) X(Reduce) X(Broadcast)
// clang-format on

struct Nccl {
#define X(name) decltype(&nccl##name) name; // NOLINT(bugprone-macro-parentheses): a declaration
    NCCL_FUNCTIONS(X)
#undef X

    /* False if the library is null or lacks a function; dlerror says which. */
    bool load(void *library) {
#define X(name) &&((name) = (decltype(name))dlsym(library, "nccl" #name))
        return library NCCL_FUNCTIONS(X);
#undef X
    }
};
