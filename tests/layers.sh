#!/bin/sh
# Fails if an include points the wrong way: lib's folders use only those before them, and kernels only lib/base.
cd "$(dirname "$0")/.." || exit
grep -rn '^#include' kernels lib tools | awk -F '[:/"<]' '
    BEGIN { for (i = split("base kernels text data model dist ckpt eval icl train tools tests", order, " "); i; i--) rank[order[i]] = i }
    {
        own = $1 == "lib" ? $2 : $1
        match($0, /["<][^\/">]*/)
        used = substr($0, RSTART + 1, RLENGTH - 1)
        if (rank[used] > rank[own] || (used ~ /^(cuda|cublas|cudnn|nccl)/ || /"kernels\/cuda/) && !/^kernels\/cuda/) {
            print "points the wrong way: " $0
            failed = 1
        }
    }
    END { exit failed }'
